import csv
import subprocess
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from torchdyn_torus import NoTorusWarning, ProjectionWarning, TorusRegularizer
from torchdyn_torus.projection.projector import Projector

from forecast import torus_alone
from systems import NO_TORUS, SYSTEMS, forecast_error, record
from training import Learner, Steps, loader, network, neural_ode, trainer

SYSTEM = SYSTEMS["repressilator"]
T, X = record(SYSTEM, samples=11, noise=0.005)


class OldLearner(Steps, pytorch_lightning.LightningModule):
    pass


def train(*callbacks, validate=False, checkpoint=None, x=X, t=T, **options):
    model = Learner(t, network(x.shape[-1], 32))
    runner = trainer(*callbacks, **{"max_steps": 12, **options})
    runner.fit(model, loader(x), loader(x) if validate else None, ckpt_path=checkpoint)
    return model


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def holds_phase(state):
    model = Learner(T, network(3, 32))
    model.load_state_dict(state)
    return forecast_error(SYSTEM, model.net, 301) < 0.05


@pytest.fixture(scope="module")
def regularizer():
    return TorusRegularizer(T, X, every=5)


@pytest.fixture(scope="module")
def final(regularizer):
    return train(regularizer).state_dict()


def test_the_trained_model_holds_phase_and_has_its_own_keys(final):
    plain = train().state_dict()
    assert holds_phase(final)
    assert not holds_phase(plain)
    assert list(final) == list(plain)


def test_the_other_namespace_gives_the_same_weights(regularizer, final):
    model = OldLearner(T, network(3, 32))
    trainer(regularizer, host=pytorch_lightning, max_steps=12).fit(model, loader(X))
    assert same(model.state_dict(), final)


def test_a_given_torus_is_used(regularizer):
    given = TorusRegularizer(torus=regularizer.torus)
    assert holds_phase(train(given).state_dict())
    assert given.fit is None


@pytest.mark.parametrize("weights_only", [False, True])
def test_validation_sees_what_is_saved_and_neither_changes_the_result(
    regularizer, final, tmp_path, weights_only
):
    seen = {}

    def look(runner, model, *_):
        seen[runner.global_step] = {k: v.clone() for k, v in model.state_dict().items()}

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_weights_only=weights_only)
    model = train(LambdaCallback(on_validation_batch_end=look), saver, regularizer, validate=True)
    assert same(model.state_dict(), final)
    for step in range(1, 13):
        saved = torch.load(tmp_path / f"step={step}.ckpt", weights_only=True)["state_dict"]
        assert same(saved, seen[step])
        assert holds_phase(saved)
    assert same(saved, final)


def test_saving_every_step_projects_only_on_schedule(regularizer, tmp_path, monkeypatch):
    calls, original = [], Projector.__call__
    monkeypatch.setattr(Projector, "__call__", lambda *args: calls.append(1) or original(*args))
    train(regularizer, ModelCheckpoint(tmp_path), validate=True)
    assert len(calls) == len([1, 6, 11, 12])
    calls.clear()
    train(regularizer)
    assert len(calls) == 1


def test_a_resumed_run_ends_like_an_unbroken_one(regularizer, final, tmp_path):
    train(regularizer, ModelCheckpoint(tmp_path, "{step}"), max_steps=7)
    resumed = train(TorusRegularizer(T, X), checkpoint=tmp_path / "step=7.ckpt")
    assert same(resumed.state_dict(), final)


def test_a_checkpoint_of_format_1_resumes_from_its_live_weights(circle):
    path = Path(__file__).parent / "stored" / "regularizer-format-1.ckpt"
    (stored,) = torch.load(path, weights_only=True)["callbacks"].values()
    seen = []
    look = LambdaCallback(on_train_epoch_start=lambda _, m: seen.append(m.net[0].weight.clone()))
    callback, model = TorusRegularizer(torus=circle), Learner(T, network(2, 16))
    trainer(callback, look, max_steps=3).fit(model, loader(X[..., :2]), ckpt_path=path)
    assert torch.equal(seen[0].cpu(), stored["live"]["vf.vf.0.weight"])
    assert callback.projection.stepping.size == stored["step"]


def test_a_checkpoint_of_format_2_resumes_with_its_attractor_and_live_weights():
    path, system = (
        Path(__file__).parent / "stored" / "regularizer-format-2.ckpt",
        SYSTEMS["van der Pol"],
    )
    (stored,) = torch.load(path, weights_only=True)["callbacks"].values()
    seen, (t, x) = [], record(system, kick=0.2)
    look = LambdaCallback(on_train_batch_start=lambda _, m, *__: seen.append(m.net[0].weight + 0))
    callback, model = TorusRegularizer(), Learner(t, network(2, 32))
    trainer(callback, look, max_steps=3).fit(model, loader(x), ckpt_path=path)
    assert torch.equal(seen[0].cpu(), stored["live"]["vf.vf.0.weight"])
    assert callback.projection.measured_rate == stored["attractors"][0]["rate"]
    assert forecast_error(system, model.net, 301) < 0.05


def test_a_checkpoint_made_after_fit_resumes_too(regularizer, final, tmp_path):
    train(regularizer, max_steps=7).trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert holds_phase(torch.load(tmp_path / "after.ckpt", weights_only=True)["state_dict"])
    assert same(train(regularizer, checkpoint=tmp_path / "after.ckpt").state_dict(), final)


def test_early_stopping_ends_with_projected_weights(regularizer):
    stopper = EarlyStopping("torus/residual", stopping_threshold=1.0)
    model = train(stopper, regularizer)
    assert model.trainer.global_step == 1
    assert holds_phase(model.state_dict())


def test_an_interrupted_run_leaves_projected_weights(regularizer):
    def interrupt(runner, *_):
        if runner.global_step == 3:
            raise KeyboardInterrupt

    model = Learner(T, network(3, 32))
    runner = trainer(regularizer, LambdaCallback(on_train_batch_start=interrupt), max_steps=9)
    with pytest.raises(SystemExit):
        runner.fit(model, loader(X))
    assert holds_phase(model.state_dict())


def test_residuals_reach_the_logger(regularizer, tmp_path):
    logger = CSVLogger(tmp_path, "", "")
    train(regularizer, logger=logger)
    (row,) = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert float(row["torus/residual"]) == pytest.approx(regularizer.projection.residual)
    assert float(row["torus/residual_before"]) > 10 * float(row["torus/residual"])


def test_phase_holds_under_the_coarse_step_that_it_was_trained_with(circle):
    t = 0.5 * torch.arange(4)
    x = circle.forecast(torch.randn(32, 2), t)
    model = train(TorusRegularizer(torus=circle), t=t, x=x)
    horizon = 0.5 * torch.arange(400)
    misses = model.node.trajectory(x[:, 0], horizon)[-1] - circle.forecast(x[:, 0], horizon)[:, -1]
    assert misses.abs().max() < 0.03  # Runge–Kutta alone would lose 0.7 radians.
    assert "sync_device_dtype" not in vars(model.node.solver)


@pytest.mark.parametrize(
    ("recordings", "message"),
    [
        (lambda: record(NO_TORUS["chaos"]), "No torus describes"),
        (lambda: record(NO_TORUS["decay"], samples=41), "No torus describes"),
        (lambda: record(NO_TORUS["family"], samples=41), "No torus describes"),
        (lambda: (lambda t, x: (t, x[..., :1]))(*record(SYSTEM, 4, 100)), "Add channels"),
        (lambda: (lambda t, x: (t, x[..., ::2]))(*record(SYSTEMS["two rotors"])), "Add channels"),
    ],
    ids=["chaos", "decay", "family", "one channel", "half the state"],
)
def test_it_stands_down_with_one_warning_and_no_change(recordings, message):
    t, x = recordings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        callback = TorusRegularizer(t, x)
        model = train(callback, t=t, x=x, max_steps=3, validate=True)
    (warning,) = [item for item in caught if item.category is NoTorusWarning]
    assert message in str(warning.message)
    assert callback.fit is callback.torus is None
    assert same(model.state_dict(), train(t=t, x=x, max_steps=3).state_dict())


def test_a_network_that_cannot_hold_the_torus_trains_as_without_it(regularizer):
    states = []
    with pytest.warns(ProjectionWarning, match="wider or deeper"):  # noqa: PT031
        for callbacks in ([], [regularizer]):
            torch.manual_seed(0)
            model = Learner(T, nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
            trainer(*callbacks, max_steps=3).fit(model, loader(X))
            states.append(model.state_dict())
    assert same(*states)


def test_clean_recordings_are_followed_more_closely_than_the_tolerance():
    system = SYSTEMS["van der Pol"]
    t, x = record(system, noise=0, seed=10)
    model = Learner(t, network(2))
    trainer(TorusRegularizer(t, x), max_steps=1).fit(model, loader(x))
    assert forecast_error(system, model.net) < 1e-4


def test_one_of_several_neural_odes_is_picked_by_name(regularizer):
    def fit(**choice):
        model = Learner(T, network(3, 32))
        model.spare = neural_ode(network(3, 32))
        callback = TorusRegularizer(torus=regularizer.torus, **choice)
        trainer(callback, max_steps=2).fit(model, loader(X))
        return [forecast_error(SYSTEM, Learner.get_submodule(model, name), 301) for name in names]

    names = ["net", "spare.vf.vf.vf"]
    with pytest.raises(ValueError, match=r"several NeuralODEs: \['node', 'spare'\]"):
        fit()
    with pytest.raises(ValueError, match="no submodule"):
        fit(field="nod")
    assert [error < 0.05 for error in fit(field="spare")] == [False, True]


def test_two_fields_that_are_given_as_modules_share_a_trainer_and_resume(regularizer, tmp_path):
    def fit(*others, **options):
        model = Learner(T, network(3, 32))
        model.spare = neural_ode(network(3, 32, seed=1))
        both = [
            TorusRegularizer(torus=regularizer.torus, field=f) for f in (model.node, model.spare)
        ]
        trainer(*both, *others, max_steps=2).fit(model, loader(X), **options)
        return model

    model = fit(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1))
    assert forecast_error(SYSTEM, model.net, 301) < 0.05
    assert forecast_error(SYSTEM, model.spare.vf.vf.vf, 301) < 0.05
    assert same(fit(ckpt_path=tmp_path / "step=1.ckpt").state_dict(), model.state_dict())


def test_a_state_of_another_size_is_refused_before_training(circle):
    model = Learner(T, network(3))
    runner = trainer(TorusRegularizer(torus=circle), max_steps=2)
    with pytest.raises(ValueError, match="coordinates of the data"):
        runner.fit(model, loader(X))
    assert runner.global_step == 0


def test_it_takes_one_source_of_data(circle):
    for arguments in (
        {"t": T},
        {"torus": circle, "select": print},
        {"t": T, "x": X, "torus": circle},
    ):
        with pytest.raises(ValueError, match="either"):
            TorusRegularizer(**arguments)


def test_it_is_a_callback_of_both_namespaces(regularizer):
    assert isinstance(regularizer, lightning.Callback)
    assert isinstance(regularizer, pytorch_lightning.Callback)


def test_a_whole_saved_network_needs_nothing_of_this_package(regularizer, tmp_path):
    torch.save(train(regularizer, validate=True).net, tmp_path / "net.pt")
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path / "net.pt"], text=True)
    assert "torchdyn_torus" not in loaded


@pytest.mark.slow
def test_a_full_training_run_forecasts_as_well_as_its_torus():
    system = SYSTEMS["warped rotors"]
    t, x = record(system)
    errors = []
    for callbacks in ([], [TorusRegularizer(t, x)]):
        model = Learner(t, network(4), 600)
        trainer(*callbacks, max_steps=600).fit(model, loader(x))
        errors.append(forecast_error(system, model.net))
    floor = torus_alone(system, seed=0)
    assert errors[1] < min(0.1, 1.3 * floor)
    assert errors[0] > 5 * floor
