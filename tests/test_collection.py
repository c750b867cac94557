"""`TorusRegularizer()` takes its data from the batches."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchdyn_torus import NormalFrameMonitor, NoTorusWarning, TorusRegularizer
from torchdyn_torus.training import collection

from cycle import CIRCLE, CLEAN, T, X, fit, holds_phase, learner, same
from training import Learner, loader, network, trainer

TIMES = T.expand(len(X), -1)
START = X[:, 0]


@pytest.mark.parametrize(
    "batch",
    [
        X,
        (X.transpose(0, 1),),
        (TIMES, X),
        (X, TIMES[..., None] + 100 * torch.arange(64)[:, None, None], torch.arange(64)),
        {"t": 60 * T, "x": X},
        (START, X),
        (START, X[:, 1:]),
    ],
    ids=["x", "time first", "t, x", "absolute", "another unit", "start, all", "start, rest"],
)
def test_common_layouts_give_the_recordings_in_the_solvers_time(batch):
    found = collection.Collection(None, shared_clock=False)
    found.add(batch, (START, T))
    assert torch.equal(torch.stack([part.states for part in found.recordings]), X.double())
    assert all(torch.equal(part.times, T.double()) for part in found.recordings)


def test_each_recording_keeps_times_of_its_own():
    t = torch.rand(64, 9).cumsum(1)
    found = collection.Collection(None, shared_clock=False)
    found.add((t, X), (START[:1], t[0]))
    assert torch.equal(torch.stack([part.times for part in found.recordings]), t.double())


@pytest.mark.parametrize("batch", [X, (TIMES, X)], ids=["x", "t, x"])
def test_recordings_that_outlast_the_solve_are_taken_whole(batch):
    found = collection.Collection(None, shared_clock=False)
    found.add(batch, (START, T[:3]))
    assert all(torch.allclose(part.times, T.double()) for part in found.recordings)


def test_a_horizon_that_grows_within_the_batch():
    class Growing(Learner):
        def loss(self, x):
            self.times = T[: 2 + self.global_step]
            return super().loss(x[:, : len(self.times)])

    assert holds_phase(fit(Growing(T, network(2, 32)), TorusRegularizer()))


def test_windows_that_grow_are_collected_again():
    class Curriculum(Learner):
        def train_dataloader(self):
            self.times = T[: (2, 9)[self.current_epoch > 0]]
            return loader(X[::8, : len(self.times)])

    model, regularizer = Curriculum(T, network(2, 32)), TorusRegularizer()
    with pytest.warns(NoTorusWarning, match="distinct samples"):
        trainer(regularizer, max_steps=3, reload_dataloaders_every_n_epochs=1).fit(model)
    assert holds_phase(model)


class Scaling(Learner):
    def loss(self, x):
        return super().loss(x / 10)


def test_data_that_the_model_rescales_needs_select():
    data = loader(10 * X, 32)
    runner = trainer(TorusRegularizer(), max_steps=4)
    with pytest.raises(ValueError, match="Pass select="):
        runner.fit(Scaling(T, network(2, 32)), data)
    assert runner.global_step == 0
    for select in (lambda batch: batch[0] / 10, lambda batch: (T, batch[0] / 10)):
        assert holds_phase(
            fit(Scaling(T, network(2, 32)), TorusRegularizer(select=select), data=data)
        )


def test_collecting_leaves_the_order_of_batches_and_the_random_state():
    class Noting(Learner):
        def loss(self, x):
            self.seen.append(x.cpu())
            return super().loss(x)

    runs = []
    for callbacks in ([], [TorusRegularizer()]):
        model = Noting(T, network(2, 32))
        model.seen = []
        fit(model, *callbacks, data=loader(X, 32, shuffle=True))
        runs.append([*model.seen, torch.get_rng_state()])
    assert all(map(torch.equal, *runs))


def test_an_endless_stream_is_collected_up_to_the_cap(monkeypatch, tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            while True:
                yield (CIRCLE.forecast(torch.randn(1, 2), T)[0] + 0.002 * torch.randn(9, 2),)

    monkeypatch.setattr(collection, "MAX_RECORDINGS", 64)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    regularizer = TorusRegularizer()
    model = fit(learner(), regularizer, saver, data=DataLoader(Stream(), 32))
    assert len(regularizer.fit.phases) == 64
    model.load_state_dict(torch.load(tmp_path / "step=2.ckpt", weights_only=True)["state_dict"])
    assert holds_phase(model)


def test_a_resumed_run_has_the_torus_of_the_first(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    whole = fit(learner(), TorusRegularizer(), saver, data=loader(X))
    path = tmp_path / "step=2.ckpt"
    stored = torch.load(path, weights_only=True)["callbacks"]
    assert not len(stored[TorusRegularizer().state_key]["held"])  # No training data is in it.
    regularizer = TorusRegularizer()
    assert same(fit(learner(), regularizer, data=loader(X), checkpoint=path), whole)
    assert regularizer.fit is None


def test_noise_stands_down_with_one_warning():
    data = loader(torch.randn_like(X), 32)
    with pytest.warns(NoTorusWarning) as caught:
        model = fit(learner(), TorusRegularizer(), data=data, validate=True)
    assert sum(item.category is NoTorusWarning for item in caught) == 1
    assert same(model, fit(learner(), data=data))


@pytest.mark.device
def test_the_variable_adds_both_callbacks_to_an_unmodified_script(monkeypatch):
    monkeypatch.setenv("TORCHDYN_TORUS", "regularizer,monitor")
    model = fit(learner())
    assert holds_phase(model)
    (monitor,) = (
        other for other in model.trainer.callbacks if isinstance(other, NormalFrameMonitor)
    )
    assert monitor.history[-1].frequency_drift < 1e-3


def test_under_the_variable_an_unknown_layout_warns_and_stands_down(monkeypatch):
    plain = fit(Scaling(T, network(2, 32)))
    monkeypatch.setenv("TORCHDYN_TORUS", "regularizer")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert same(fit(Scaling(T, network(2, 32))), plain)
    (warning,) = (item for item in caught if item.category is NoTorusWarning)
    assert "select=" in str(warning.message)


def test_the_users_own_callback_wins_over_the_variables(monkeypatch):
    alone = fit(learner(), TorusRegularizer(torus=CIRCLE))
    monkeypatch.setenv("TORCHDYN_TORUS", "regularizer")
    assert same(fit(learner(), TorusRegularizer(torus=CIRCLE)), alone)


def test_supplied_twins_act_once_and_resume(monkeypatch, tmp_path):
    expected = fit(learner(), TorusRegularizer(), data=loader(X))
    monkeypatch.setenv("TORCHDYN_TORUS", "regularizer")
    earlier = trainer(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)).callbacks
    assert same(fit(learner(), *earlier, data=loader(X)), expected)
    assert same(fit(learner(), data=loader(X), checkpoint=tmp_path / "step=2.ckpt"), expected)


class Configured(Learner):
    def __init__(self):
        super().__init__(T, network(2, 32))

    def train_dataloader(self):
        return DataLoader(TensorDataset(CLEAN), 32)


def test_lightning_cli_builds_the_callbacks_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(
        """
        trainer:
          max_steps: 4
          barebones: true
          callbacks:
            - class_path: torchdyn_torus.TorusRegularizer
              init_args: {rate: 1.5, dim: 1}
            - class_path: torchdyn_torus.NormalFrameMonitor
        """
    )
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", str(tmp_path / "config.yaml")])
    cli = LightningCLI(Configured, save_config_callback=None)
    assert holds_phase(cli.model)
    assert float(cli.trainer.callbacks[1].history[-1].exponents) == pytest.approx(-1.5, abs=0.15)
