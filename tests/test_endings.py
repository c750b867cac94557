"""What is saved is the model, however a run ends and whoever saves it."""

import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
)
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.prune import custom_from_mask

from torchdyn_torus import TorusRegularizer

from cycle import CIRCLE, T, X, fit, holds_phase, learner, same
from training import Learner, loader, network


def stored(path):
    model = learner()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model


def at_step(step, action):
    return lambda trainer, *_: action(trainer) if trainer.global_step == step else None


def stop(trainer):
    trainer.should_stop = True


class LateStop(EarlyStopping):
    """It decides at the end of an epoch, after validation has saved."""

    def _run_early_stopping_check(self, trainer):
        at_step(4, stop)(trainer)


@pytest.mark.parametrize(
    ("ender", "saving"),
    [
        (lambda: LambdaCallback(on_train_batch_end=at_step(3, stop)), {}),
        (lambda: LambdaCallback(on_validation_end=at_step(4, stop)), {}),
        (
            lambda: LateStop("val_loss", check_on_train_epoch_end=True),
            {"save_on_train_epoch_end": False},
        ),
        (lambda: LambdaCallback(on_train_epoch_end=at_step(4, stop)), {"every_n_train_steps": 2}),
        (lambda: LambdaCallback(on_train_epoch_end=at_step(4, stop)), {"every_n_train_steps": 3}),
        (lambda: EarlyStopping("val_loss", patience=2, min_delta=1), {"monitor": "val_loss"}),
    ],
    ids=["in a batch", "by validation", "after saving", "saved by step", "between saves", "early"],
)
def test_the_last_checkpoint_is_the_model(tmp_path, ender, saving):
    saver = ModelCheckpoint(tmp_path, save_last=True, **saving)
    model = fit(
        learner(), saver, ender(), TorusRegularizer(torus=CIRCLE), validate=True, max_steps=99
    )
    step = model.trainer.global_step
    assert same(stored(saver.last_model_path), model)
    assert same(model, fit(learner(), TorusRegularizer(torus=CIRCLE), max_steps=step))
    if saver.monitor is None and f"step={step}" in saver.best_model_path:
        assert same(stored(saver.best_model_path), model)


def test_a_run_that_is_out_of_time_saves_its_last_model(tmp_path):
    saver, delay = ModelCheckpoint(tmp_path), at_step(5, _expire)
    callbacks = TorusRegularizer(torus=CIRCLE), saver, LambdaCallback(on_train_batch_start=delay)
    model = fit(learner(), *callbacks, max_steps=99, max_time={"hours": 1})
    assert model.trainer.global_step == 6
    assert same(stored(saver.best_model_path), model)


def _expire(trainer):
    (timer,) = (other for other in trainer.callbacks if type(other).__name__ == "Timer")
    timer._offset = 3600


@pytest.mark.skipif(not hasattr(ModelCheckpoint(), "save_on_exception"), reason="since 2.5.3")
@pytest.mark.parametrize(
    ("action", "raised"),
    [
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
    ],
    ids=["an error", "SIGTERM"],
)
def test_a_checkpoint_on_exception_is_the_model_and_resumes(tmp_path, action, raised):
    saver, model = ModelCheckpoint(tmp_path, save_on_exception=True, save_top_k=0), learner()
    ender, data = LambdaCallback(on_train_epoch_end=at_step(3, action)), loader(X)
    with pytest.raises(raised):
        fit(
            model,
            TorusRegularizer(torus=CIRCLE),
            saver,
            ender,
            data=data,
            validate=True,
            max_steps=9,
        )
    (path,) = tmp_path.glob("*.ckpt")
    assert same(stored(path), model)
    assert holds_phase(model)
    resumed = fit(
        learner(), TorusRegularizer(torus=CIRCLE), data=data, checkpoint=path, max_steps=6
    )
    assert same(resumed, fit(learner(), TorusRegularizer(torus=CIRCLE), data=data, max_steps=6))


def test_hooks_see_what_validation_scored_and_then_the_final_weights():
    seen = {}

    def look(name):
        return lambda trainer, model, *_: seen.setdefault(name, {}).update(
            {trainer.global_step: parameters_to_vector(model.parameters()).tolist()}
        )

    hooks = "on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"
    watcher = LambdaCallback(**{name: look(name) for name in hooks})
    options = {"validate": True, "num_sanity_val_steps": 0, "max_steps": 6}
    model = fit(learner(), watcher, TorusRegularizer(torus=CIRCLE), **options)
    assert seen[hooks[0]] == seen[hooks[1]] == seen[hooks[2]]
    assert list(seen[hooks[0]]) == [2, 4, 6]
    assert seen[hooks[3]] == {6: parameters_to_vector(model.parameters()).tolist()}
    assert holds_phase(model)


def test_an_edit_of_the_scored_weights_is_not_lost():
    seen = []
    edit = LambdaCallback(
        on_train_epoch_end=lambda _, model: model.net[0].weight.data[0].zero_(),
        on_train_epoch_start=lambda _, model: seen.append(model.net[0].weight.clone()),
    )
    fit(learner(), edit, validate=True, max_steps=3)
    fit(learner(), edit, TorusRegularizer(torus=CIRCLE), validate=True, max_steps=3)
    assert not seen[3][0].any()
    assert torch.equal(seen[1], seen[3])


def test_pruning_after_validation_trains_on_from_the_live_weights():
    def prune(trainer, model):
        if trainer.current_epoch == 0:
            custom_from_mask(model.net[2], "weight", torch.ones(32, 32).fill_diagonal_(0))

    states = []
    for validate in True, False:
        callbacks = TorusRegularizer(torus=CIRCLE), LambdaCallback(on_train_epoch_end=prune)
        states.append(fit(learner(), *callbacks, validate=validate, max_steps=6))
    assert same(*states)
    assert holds_phase(states[0])


def test_a_learning_rate_finder_in_mid_run_leaves_the_live_weights(tmp_path):
    class Finder(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, model)
                found.append(parameters_to_vector(model.parameters()).tolist())

    found, options = [], {"max_steps": -1, "max_epochs": 3, "default_root_dir": tmp_path}
    for callbacks in [], [TorusRegularizer(torus=CIRCLE)]:
        finder = Finder(num_training_steps=3, update_attr=False)
        model = fit(Learner(T, network(2, 32)), finder, *callbacks, validate=True, **options)
    assert found[0] == found[1]
    assert holds_phase(model)
