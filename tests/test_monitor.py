import math
import warnings

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from matplotlib.figure import Figure
from torch import nn

from torchdyn_torus import NormalFrameMonitor, TorusRegularizer, find_torus, normal_frame, plots

from systems import rotors
from training import Learner, Steps, loader, network, trainer

T = 0.1 * torch.arange(4)
X = torch.tensor([1.0, 0.2]).expand(8, 4, 2)


class Rotor(nn.Module):
    """A circle at the frequency 1.5, whose exponent is −`rate`. Each step lowers that by 0.25."""

    def __init__(self, rate):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(rate))

    def forward(self, x):
        return self.rate * rotors(0)(x) + 1.5 * torch.stack([-x[:, 1], x[:, 0]], 1)


class Fading(Learner):
    def training_step(self, batch, index):
        return 0 * self.loss(batch[0]) + self.net.rate

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def fade(*callbacks, rate=0.75, batch=8, **options):
    runner = trainer(*callbacks, **{"max_steps": 4, **options})
    runner.fit(Fading(T, Rotor(rate)), loader(X, batch))
    return runner


def test_it_follows_the_exponent_through_zero():
    monitor = NormalFrameMonitor(every=1)
    runner = fade(monitor)
    statuses = [(report.step, report.status) for report in monitor.history]
    assert statuses == [(1, "attracting"), (2, "attracting"), (3, "neutral"), (4, "repelling")]
    tops = [float(report.exponents[0]) for report in monitor.history]
    assert tops == pytest.approx([-0.5, -0.25, 0, 0.25], abs=1e-3)
    assert float(runner.callback_metrics["torus/frequency_1"]) == pytest.approx(1.5, abs=1e-3)
    line = plots.exponents(monitor.history, Figure().add_subplot()).lines[-1]
    assert line.get_ydata().tolist() == tops


def test_drift_is_measured_against_the_given_torus(circle):
    slow = type(circle).from_function(circle, [1.2])
    runner = fade(NormalFrameMonitor(slow), max_steps=1)
    assert float(runner.callback_metrics["torus/frequency_drift"]) == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize("watcher_first", [False, True])
def test_early_stopping_sees_a_fresh_value_at_each_check(watcher_first):
    stopper = EarlyStopping("torus/top_exponent", mode="max", stopping_threshold=-0.3)
    callbacks = [NormalFrameMonitor(every=100), stopper]
    assert fade(*callbacks[:: -1 if watcher_first else 1], rate=1.0).global_step == 3


def test_a_checkpoint_within_an_epoch_sees_a_fresh_value(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="torus/top_exponent", every_n_train_steps=2)
    fade(NormalFrameMonitor(every=100), saver, rate=1.5, batch=1)
    assert float(saver.best_model_score) == pytest.approx(-1, abs=1e-3)


def test_it_measures_no_more_often_than_a_watcher_checks(tmp_path):
    monitor = NormalFrameMonitor(every=100)
    fade(monitor, ModelCheckpoint(tmp_path, monitor="torus/found", every_n_epochs=2), rate=1.5)
    assert [report.step for report in monitor.history] == [2, 4]


def test_it_only_looks():
    def train(*callbacks):
        net = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.1), network(2, 16))
        model = Learner(T, net)
        trainer(*callbacks, max_steps=3).fit(model, loader(X + torch.randn(8, 4, 2), shuffle=True))
        gradients = [weight.grad for weight in model.parameters()]
        tensors = [*model.state_dict().values(), *gradients, torch.get_rng_state()]
        return tensors, (model.node.vf.nfe, net.training, len(model.node.vf._forward_pre_hooks))

    torch.manual_seed(1)
    plain = train()
    torch.manual_seed(1)
    watched = train(NormalFrameMonitor(every=1))
    assert all(map(torch.equal, plain[0], watched[0]))
    assert plain[1] == watched[1]


@pytest.mark.parametrize("weight", [-1.0, 1.0, math.nan])
def test_no_torus_is_a_quiet_status(weight):
    net, monitor = nn.Linear(2, 2, bias=False), NormalFrameMonitor(every=1)
    net.weight.data = weight * torch.eye(2)
    runner = trainer(monitor, max_steps=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runner.fit(Learner(T, net), loader(X))
    assert [item for item in caught if "lightning" not in item.filename] == []
    assert [(report.status, report.exponents) for report in monitor.history] == [
        ("not_found", None)
    ] * 2
    assert runner.callback_metrics["torus/found"] == 0


@pytest.mark.parametrize("monitor_first", [False, True])
def test_the_last_report_is_of_the_projected_weights(circle, monitor_first):
    model, monitor = Learner(T, network(2)), NormalFrameMonitor()
    callbacks = [TorusRegularizer(torus=circle, rate=0.8), monitor]
    trainer(*callbacks[:: -1 if monitor_first else 1], max_steps=2).fit(
        model, loader(circle.forecast(X[:, 0], T))
    )
    (report,) = monitor.history
    exact = normal_frame(model.net, find_torus(model.net, circle)).exponents
    assert report.exponents.tolist() == pytest.approx(exact.tolist(), abs=1e-3)
    assert float(exact) == pytest.approx(-0.8, abs=0.1)
    assert report.frequency_drift < 1e-3


def test_a_watched_value_is_that_of_the_checkpoint(circle, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="torus/top_exponent", mode="max")
    callbacks = [NormalFrameMonitor(), TorusRegularizer(torus=circle, every=2), saver]
    model = Learner(T, network(2))
    trainer(*callbacks, max_steps=4).fit(model, loader(circle.forecast(X[:, 0], T)))
    model.load_state_dict(torch.load(saver.best_model_path, weights_only=True)["state_dict"])
    exact = normal_frame(model.net, find_torus(model.net, circle)).exponents
    assert float(saver.best_model_score) == pytest.approx(float(exact), abs=1e-3)


def test_the_variable_supplies_it_and_the_users_own_wins(monkeypatch):
    monkeypatch.setenv("TORCHDYN_TORUS", "monitor")
    for own in ([], [NormalFrameMonitor()]):
        runner = fade(*own, max_steps=1)
        monitors = [other for other in runner.callbacks if isinstance(other, NormalFrameMonitor)]
        assert [len(monitor.history) for monitor in monitors] == [1] + [0] * len(own)


def test_the_older_namespace(circle):
    class Old(Steps, pytorch_lightning.LightningModule):
        pass

    monitor = NormalFrameMonitor(circle)
    trainer(monitor, host=pytorch_lightning, max_steps=1).fit(Old(T, Rotor(1.0)), loader(X))
    assert monitor.history[-1].status == "attracting"


class Gathering(Fading):
    def on_train_end(self):
        (monitor,) = (c for c in self.trainer.callbacks if isinstance(c, NormalFrameMonitor))
        steps = self.all_gather(torch.tensor([report.step for report in monitor.history]))
        assert torch.equal(steps[0], steps[1])
        assert steps[0, [0, -1]].tolist() == [20, 40]


@pytest.mark.slow
def test_two_processes_report_at_the_same_steps(two_processes):
    two_processes(
        "from test_monitor import *\n"
        "runner = trainer(NormalFrameMonitor(), max_steps=40, **DDP)\n"
        "runner.fit(Gathering(T, Rotor(11.0)), loader(X))\n"
    )
