"""The regulariser under the Trainers that people configure."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from torchdyn_torus import NormalFrameMonitor, TorusRegularizer

from cycle import CIRCLE, GOOD, T, X, fit, holds_phase, learner, miss, same
from training import DEFAULTS, Learner, loader, network

WeightAveraging = getattr(lightning.pytorch.callbacks, "WeightAveraging", None)
since_2_6 = pytest.mark.skipif(WeightAveraging is None, reason="it came with Lightning 2.6")


def half_precision():
    # Lightning would turn "16-mixed" into bf16 on a CPU.
    device = DEFAULTS["accelerator"]
    return {"plugins": [MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))]}


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"accumulate_grad_batches": 2},
        lambda: {"gradient_clip_val": 0.1},
        lambda: {"precision": "bf16-mixed"},
        half_precision,
        lambda: {"fast_dev_run": 2},
    ],
    ids=["accumulation", "clipping", "bf16", "fp16", "fast_dev_run"],
)
def test_a_trainer_option_keeps_the_gain(options):
    assert holds_phase(fit(learner(), TorusRegularizer(), validate=True, **options()))


class TwoOptimisers(Learner):
    automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch[0]))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 1e-2) for part in (self.net[0], self.net[1:])]


class Lbfgs(Learner):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.parametrize("kind", [TwoOptimisers, Lbfgs], ids=["manual, several", "L-BFGS"])
@pytest.mark.device
def test_any_optimisation_keeps_the_gain(kind):
    assert holds_phase(fit(kind(T, network(2, 32)), TorusRegularizer(), validate=True))


def test_a_second_fit_keeps_the_gain():
    regularizer = TorusRegularizer()
    model = fit(learner(), regularizer)
    model.trainer.fit_loop.epoch_loop.max_steps = 8
    model.trainer.fit(model, loader(X, 32))
    assert model.trainer.global_step == 8
    assert holds_phase(model)
    assert holds_phase(fit(model, regularizer))


@pytest.mark.device
def test_early_stopping_is_not_decided_by_an_old_projection():
    model = fit(
        learner(),
        TorusRegularizer(torus=CIRCLE),
        EarlyStopping("val_loss", patience=2),
        validate=True,
        max_steps=50,
    )
    assert holds_phase(model)
    (regularizer, *_) = model.trainer.callbacks
    assert regularizer.state_dict()["projected_at"] == model.trainer.global_step < 50


class Forecasting(Learner):
    def validation_step(self, batch, index):
        self.log("miss", miss(lambda x, t: self.node.trajectory(x.to(self.device), t).cpu()))


def stored(path):
    model = learner()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model


def test_the_best_checkpoint_forecasts_as_its_score_says(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="miss")
    model = Forecasting(T, network(2, 32))
    fit(model, TorusRegularizer(every=2), saver, validate=True, limit_val_batches=1)
    score = float(saver.best_model_score)
    assert miss(stored(saver.best_model_path).node.trajectory) == pytest.approx(score, abs=1e-4)
    assert score < GOOD


def copyable(kind=Learner):
    model = kind(T, network(2, 32))
    model.node.vf_params = model.node.vf_params.detach()  # Or torch cannot copy a NeuralODE.
    return model


@since_2_6
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_weight_averaging_validates_saves_and_ends_projected(tmp_path, order, weights_only):
    saver = ModelCheckpoint(tmp_path, monitor="miss", mode="max", save_weights_only=weights_only)
    callbacks = [TorusRegularizer(torus=CIRCLE), WeightAveraging()][::order]
    model = fit(copyable(Forecasting), *callbacks, saver, validate=True, limit_val_batches=1)
    score = float(saver.best_model_score)
    assert miss(stored(saver.best_model_path).node.trajectory) == pytest.approx(score, abs=1e-4)
    assert score < GOOD
    assert holds_phase(model)


@since_2_6
def test_weight_averaging_resumes_like_an_unbroken_run(tmp_path):
    def run(*others, **options):
        callbacks = TorusRegularizer(torus=CIRCLE), WeightAveraging(), *others
        return fit(copyable(), *callbacks, data=loader(X), **options)

    run(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1))
    assert same(run(checkpoint=tmp_path / "step=2.ckpt"), run())


@pytest.mark.device
def test_stochastic_weight_averaging_ends_projected():
    callbacks = TorusRegularizer(torus=CIRCLE), StochasticWeightAveraging(1e-2, 1)
    assert holds_phase(fit(copyable(), *callbacks, max_steps=-1, max_epochs=3))


def test_a_callback_that_swaps_weights_by_itself_is_refused():
    swap = LambdaCallback(on_validation_start=lambda _, model: nn.init.zeros_(model.net[0].bias))
    with pytest.raises(ValueError, match="use Lightning's WeightAveraging"):
        fit(learner(), TorusRegularizer(torus=CIRCLE), swap, validate=True, num_sanity_val_steps=0)


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
@pytest.mark.parametrize("kind", [TorusRegularizer, NormalFrameMonitor])
def test_sharded_strategies_are_refused(name, kind):
    assert hasattr(lightning.pytorch.strategies, name)
    strategy = type(name, (SingleDeviceStrategy,), {})()  # The real ones need GPUs.
    with pytest.raises(ValueError, match='Use strategy="ddp"'):
        fit(learner(), kind(), strategy=strategy, accelerator="cpu")
