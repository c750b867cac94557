"""Two processes end alike, and neither waits for the other, whatever differs between them."""

import os
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from torch import nn

from torchdyn_torus import NormalFrameMonitor, NoTorusWarning, TorusRegularizer
from torchdyn_torus.projection.projector import Projector

from cycle import CIRCLE, Spring, T, X, holds_phase, learner, same
from training import Learner, loader, network, trainer

pytestmark = pytest.mark.slow


class Ranked(Learner):
    """Each process sees half of the cycle, from which no torus could be fitted."""

    def train_dataloader(self):
        return loader(X.chunk(2)[self.global_rank], 16)

    val_dataloader = train_dataloader

    def on_train_end(self):
        weights = self.all_gather(nn.utils.parameters_to_vector(self.parameters()))
        assert torch.equal(weights[0], weights[1])


def pool(folder, options):
    own = X.chunk(2)[int(os.environ.get("LOCAL_RANK", 0))]
    for field, data in (network(2, 32), ()), (network(2, 32), (T, own)), (Spring(), ()):
        callback, model = TorusRegularizer(*data, every=2), Ranked(T, field)
        trainer(callback, ModelCheckpoint(folder), max_steps=6, **options).fit(model)
        assert holds_phase(model)
        assert len(callback.fit.phases) == len(X)


def test_two_processes_use_all_data_and_end_alike(two_processes, tmp_path):
    two_processes(f"from test_processes import pool\npool({str(tmp_path)!r}, DDP)")


class Disagreeing(Ranked):
    """The score rises in one process and falls in the other, and the step needs them both."""

    def training_step(self, batch, index):
        self.all_gather(batch[0])
        return self.loss(batch[0])

    def validation_step(self, batch, index):
        self.log("score", self.global_step * (2.0 * self.global_rank - 1))


def stop_early(options):
    model, stopper = Disagreeing(T, network(2, 32)), EarlyStopping("score", patience=3)
    trainer(TorusRegularizer(T, X), NormalFrameMonitor(), stopper, max_epochs=9, **options).fit(
        model
    )
    assert model.trainer.global_step == 8
    assert holds_phase(model)


def test_early_stopping_on_scores_that_differ(two_processes):
    two_processes("from test_processes import stop_early\nstop_early(DDP)")


class Unreadable(Ranked):
    """One batch of one process is solved from other states than its own."""

    def loss(self, x):
        return super().loss(x + 0.01 * (self.global_rank == self.global_step == 1))


def fail_alone(options):
    def run(kind):
        trainer(max_epochs=3, **options).fit(model := kind(T, network(2, 32)))
        return model

    Projector.__call__ = lambda *_: 1 / 0  # Only the first process projects.
    for kind, cause in (Unreadable, "select="), (Ranked, "by zero"):
        os.environ["TORCHDYN_TORUS"] = "off"
        plain = run(kind)
        os.environ["TORCHDYN_TORUS"] = "regularizer,monitor"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert same(run(kind), plain)
        (warning,) = (item for item in caught if item.category is NoTorusWarning)
        assert cause in str(warning.message)


def test_a_failure_in_one_process_has_both_stand_down(two_processes):
    two_processes("from test_processes import fail_alone\nfail_alone(DDP)")


class Speedup(Callback):
    def on_train_end(self, trainer, model):
        trainer.strategy.barrier()
        trainer.callback_metrics["frequency"] = trainer.callbacks[0].torus.frequencies[0].detach()


def spawn():
    found = []
    for options in {}, {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}:
        model = learner()
        model.node.vf_params = model.node.vf_params.detach()
        callback = TorusRegularizer(torus=CIRCLE, loss={"learn_frequencies": True}, project=False)
        runner = trainer(callback, Speedup(), max_steps=5, **options)
        runner.fit(model, loader(X, 16))
        found.append(float(runner.callback_metrics["frequency"]) - 2)
    assert abs(found[0]) > 1e-3
    assert found[1] == pytest.approx(found[0], rel=0.01)


def test_spawned_processes_do_not_share_the_collocation_loss(two_processes):
    two_processes("from test_processes import spawn\nif __name__ == '__main__':\n    spawn()")
