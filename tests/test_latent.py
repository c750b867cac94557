"""Latent models: an encoder, a NeuralODE and a decoder."""

import logging
import math

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchdyn.nn import Augmenter

from torchdyn_torus import NormalFrameMonitor, NoTorusWarning, TorusRegularizer, WaveRegression

from cycle import GOOD, T, X, fit, miss, same
from training import Learner, loader, network, neural_ode, trainer

TIMES = 0.25 * torch.arange(12)
STEPS = 150


def signal(phases, t):
    return ((phases + 2 * t).cos() + 0.3 * (2 * (phases + 2 * t) + 1).cos())[..., None]


PHASES = math.tau * torch.rand(64, 1, generator=torch.Generator().manual_seed(0))
Y = signal(PHASES, TIMES) + 0.01 * torch.randn(
    64, 12, 1, generator=torch.Generator().manual_seed(1)
)


class Model(lightning.LightningModule):
    def __init__(self, size=3, outputs=None, last=nn.Identity):
        super().__init__()
        self.node, self.decoder = neural_ode(network(size, 32), "euler"), nn.Linear(size, 1)
        layers = nn.Flatten(), nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, outputs or size), last()
        self.encoder = nn.Sequential(*layers)

    def encode(self, t, y):
        return self.encoder(y)

    def forward(self, start, t):
        return self.decoder(self.node.trajectory(start, t)).transpose(0, 1)

    def training_step(self, batch):
        return (self(self.encode(TIMES, batch[0]), TIMES) - batch[0]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 3e-2)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)]


class Variational(Model):
    """Its loss is a sum, thousands of times a mean square."""

    def __init__(self):
        super().__init__(outputs=6)

    def encode(self, t, y):
        mean, log_scale = self.encoder(y).chunk(2, 1)
        return torch.distributions.Normal(mean, (log_scale - 2).exp())

    def training_step(self, batch):
        posterior = self.encode(TIMES, batch[0])
        prior = torch.distributions.Normal(0, 1)
        misfit = (self(posterior.rsample(), TIMES) - batch[0]).square().sum() / (2 * 0.05**2)
        return misfit + torch.distributions.kl_divergence(posterior, prior).sum()


def train(model, *others, y=Y, **options):
    regularizer = TorusRegularizer(TIMES, y, encode=model.encode)
    return fit(model, regularizer, *others, data=loader(y), **{"max_steps": STEPS, **options})


@torch.no_grad()
def error(model, t=TIMES):
    """On unseen recordings, over 30 cycles."""
    phases, horizon = torch.arange(8.0)[:, None], 0.25 * torch.arange(400)
    start = model.encode(t, signal(phases, t))
    start = start if isinstance(start, torch.Tensor) else start.mean
    return float((model(start, horizon) - signal(phases, horizon)).square().mean().sqrt())


def test_one_channel_is_forecast_and_the_monitor_sees_the_latent_cycle(caplog):
    monitor = NormalFrameMonitor()
    logging.disable(logging.NOTSET)
    try:
        model = train(Model(), monitor)
    finally:
        logging.disable(logging.INFO)
    assert "holds that field fixed" in caplog.text
    assert error(model) < 0.08
    assert error(fit(Model(), data=loader(Y), max_steps=STEPS)) > 0.4
    assert monitor.history[-1].status == "attracting"
    assert monitor.history[-1].frequency_drift < 1e-4


@pytest.mark.parametrize(
    "build", [Variational, lambda: Model(last=nn.Tanh)], ids=["variational", "bounded"]
)
def test_other_encoders(build):
    assert error(train(build())) < 0.08


def test_latent_states_begin_with_the_solvers_clock_and_not_the_first_sample():
    class Irregular(Model):
        def __init__(self):
            super().__init__()
            self.waves = WaveRegression(2, frequencies=[2.0, 4.0], max_frequency=5.0, rounds=0)
            self.encoder = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))

        def encode(self, t, y):
            return self.encoder(self.waves.spectrum(y, t, origin=0.0).coefficients.flatten(1))

        def training_step(self, batch):
            t, y = batch
            path = self(self.encode(t, y), 0.25 * torch.arange(20))
            return (path.take_along_dim((4 * t).long()[..., None], 1) - y).square().mean()

    t = 0.25 * (2 + torch.rand(64, 18).argsort(1)[:, :12].sort(1).values)
    y, model = signal(PHASES, t) + 0.01 * torch.randn(64, 12, 1), Irregular()
    data = DataLoader(TensorDataset(t, y), 64)
    fit(model, TorusRegularizer(t, y, encode=model.encode), data=data, max_steps=STEPS)
    assert error(model, TIMES + 1) < 0.08


@pytest.mark.device
def test_the_field_stays_fixed_and_a_resumed_run_ends_alike(tmp_path):
    whole = train(Model(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), max_steps=5)
    first = torch.load(tmp_path / "step=1.ckpt", weights_only=True)["state_dict"]
    unmoved = {
        key for key, value in whole.state_dict().items() if torch.equal(value, first[key].cpu())
    }
    assert unmoved == {key for key in first if key.startswith("node")}
    assert same(train(Model(), checkpoint=tmp_path / "step=3.ckpt", max_steps=5), whole)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it came with torch 2.9")
def test_it_works_beside_torchs_newer_precision_settings(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert train(Model(), max_steps=1).trainer.callbacks[0].projection.succeeded


class Augmented(Learner):
    def __init__(self, channels, function):
        super().__init__(T, network(channels + 2, 32))
        self.augmenter = Augmenter(1, 2, function)

    def encode(self, t, y):
        return self.augmenter(y[:, 0])

    def observed(self, start, t):
        return self.node.trajectory(self.augmenter(start), t)[..., 2:]

    def loss(self, x):
        return (self.observed(x[:, 0], T).transpose(0, 1) - x).square().mean()


@pytest.mark.parametrize("learned", [False, True])
def test_an_augmenter_keeps_the_observed_channels(learned):
    model = Augmented(2, nn.Linear(2, 2) if learned else None)
    fit(model, TorusRegularizer(T, X, encode=model.encode))
    assert miss(model.observed) < GOOD


@pytest.mark.parametrize(
    ("build", "y", "message"),
    [
        (Model, torch.randn(64, 12, 1), "No torus describes"),
        (lambda: Model(size=1), Y, "needs 2 latent channels"),
        (lambda: Augmented(1, nn.Linear(1, 2)), Y, "reads one sample"),
    ],
    ids=["noise", "too small", "one sample"],
)
def test_it_stands_down_and_changes_nothing(build, y, message):
    data = loader(y[:, :9] if isinstance(model := build(), Augmented) else y)
    with pytest.warns(NoTorusWarning, match=message):
        fit(model, TorusRegularizer(TIMES, y, encode=model.encode), data=data)
    torch.manual_seed(0)
    assert same(model, fit(build(), data=data))


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda model: lambda t, y: model.encode(t, y)[:, :2], r"must map \(batch, 2\)"),
        (lambda model: lambda t, y: model.encode(t, y)[:, None], "first latent states"),
        (lambda model: lambda t, y: model.encode(t, y).detach(), "differentiable"),
    ],
)
def test_a_wrong_encoder_is_refused_before_training(encode, message):
    model = Model()
    runner = trainer(TorusRegularizer(TIMES, Y, encode=encode(model)), max_steps=2)
    with pytest.raises(ValueError, match=message):
        runner.fit(model, loader(Y))
    assert runner.global_step == 0


class Ranked(Model):
    def train_dataloader(self):
        return loader(Y.chunk(2)[self.global_rank])

    def on_train_end(self):
        tori = self.all_gather(self.trainer.callbacks[0].torus.coefficients)
        weights = self.all_gather(nn.utils.parameters_to_vector(self.parameters()))
        assert torch.equal(*tori)
        assert torch.equal(*weights)
        assert error(self) < 0.08


@pytest.mark.slow
def test_two_processes_share_one_latent_torus(two_processes):
    two_processes(
        "from test_latent import *\n"
        "own, model = Y.chunk(2)[int(os.environ.get('LOCAL_RANK', 0))], Ranked()\n"
        "callback = TorusRegularizer(TIMES, own, encode=model.encode)\n"
        "trainer(callback, max_steps=STEPS, **DDP).fit(model)\n"
    )
