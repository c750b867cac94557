"""New weights are judged on the user's own loss, and judging leaves no trace."""

import csv
import math
import random
import warnings

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from torchdyn_torus import NoTorusWarning, ProjectionWarning, TorusRegularizer, regularize
from torchdyn_torus.projection.projector import Projector
from torchdyn_torus.training import batches, guard, run
from torchdyn_torus.training.weights import read

from cycle import CIRCLE, GOOD, T, X, fit, holds_phase, learner, miss, same
from systems import orbits, rotors
from training import Learner, loader, network, neural_ode

STEPS = 40


class ByHand(Learner):
    automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch[0]))
        optimizer.step()


class Likelihood(Learner):
    """A loss that falls below zero, in a dictionary."""

    def training_step(self, batch):
        return {"loss": self.loss(batch[0]) / (2 * 0.05**2) + math.log(0.05)}


class Offset(Learner):
    """The likelihood at a variance of 1, which is nearly all its constant."""

    def training_step(self, batch):
        return self.loss(batch[0]) / 2 + math.log(math.tau) / 2


@pytest.mark.parametrize(
    ("kind", "t", "x"),
    [
        (Learner, 2 * T, X),
        (Learner, T, X.flip(1)),
        (ByHand, 2 * T, X),
        (Likelihood, 2 * T, X),
        (Offset, 2 * T, X),
    ],
    ids=["another unit of time", "reversed", "manual optimisation", "a negative loss", "an offset"],
)
def test_other_data_than_the_models_changes_nothing_and_warns_once(kind, t, x):
    regularizer = TorusRegularizer(t, x, every=STEPS)
    options = {"max_steps": STEPS, "validate": True, "check_val_every_n_epoch": STEPS // 2 - 1}
    with pytest.warns(ProjectionWarning) as caught:
        model = fit(kind(T, network(2, 32)), regularizer, **options)
    (warning,) = (str(item.message) for item in caught if item.category is ProjectionWarning)
    assert "after a projection and" in warning
    assert "units of time" in warning
    report = regularizer.projection
    assert f"is {report.loss_before:.3g}, and would be {report.loss:.3g}" in report.failure
    assert same(model, fit(kind(T, network(2, 32)), **options))


def test_transients_at_the_end_of_a_sorted_loader_are_not_lost(monkeypatch):
    monkeypatch.setattr(batches, "KEPT", 4)
    off = orbits(rotors(-2.0), X[:, 0] * (0.3 + 1.5 * torch.rand(64, 1)), len(T))
    data, plain = loader(torch.cat([X, off]), 16), learner(anneal_over=150)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ProjectionWarning)
        model = fit(learner(anneal_over=150), TorusRegularizer(T, X), data=data, max_steps=150)
    assert model.loss(off) < 2 * fit(plain, data=data, max_steps=150).loss(off)


def test_a_rejected_projection_gives_way_to_a_refinement():
    # The loss knows that the cycle does not attract, and the data on it cannot.
    net, beside = network(2, 32), torch.cat([0.95 * X[:, 0], 1.05 * X[:, 0]])

    def loss():
        return (net(beside) - 2 * beside.flip(1) * torch.tensor([1, -1])).square().mean()

    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    report = regularize(net, T, X, objective=loss, rate=5)
    assert (report.method, report.succeeded) == ("refinement", True)
    assert report.loss == pytest.approx(loss().item())


def test_regularize_judges_by_the_data_that_it_is_given(monkeypatch):
    net = network(2, 32)
    regularize(net, T, X)
    before = net(X[:, 0])

    def spoil(projector, field, stepping, project=Projector.__call__):
        report = project(projector, field, stepping)
        net[-1].bias.data += 0.1
        return report

    monkeypatch.setattr(Projector, "__call__", spoil)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ProjectionWarning)
        regularize(net, T, X)
    assert (net(X[:, 0]) - before).abs().max() < 0.01


def test_judging_touches_no_state_of_the_run(tmp_path):
    class Busy(Learner):
        def __init__(self):
            super().__init__(T, network(2, 32))
            self.mean, self.norm = torchmetrics.MeanMetric(), nn.BatchNorm1d(2)
            self.count, self.losses, self.generator = 0, [], torch.Generator().manual_seed(0)
            self.register_buffer("total", torch.zeros(()))

        def training_step(self, batch, index):
            draws = random.random() + np.random.rand() + torch.rand(())  # noqa: NPY002
            self.total += draws + torch.rand((), generator=self.generator)
            self.norm(batch[0][:, 0])
            self.count += 1
            self.losses.append((loss := self.loss(batch[0])).item())
            self.mean.update(loss)
            self.log("loss", loss, on_epoch=True)
            self.logger.log_metrics({"direct": self.count}, self.global_step)
            return loss

    runs = []
    for name, callbacks in ("plain", []), ("ours", [TorusRegularizer(T, X, every=2)]):
        random.seed(0), np.random.seed(0)  # noqa: NPY002
        logger = CSVLogger(tmp_path, name, "")
        model = fit(Busy(), *callbacks, validate=True, logger=logger, log_every_n_steps=1)
        rows = list(csv.DictReader((tmp_path / name / "metrics.csv").read_text().splitlines()))
        logged = [
            [row[key] for row in rows if row[key]] for key in ("loss_step", "loss_epoch", "direct")
        ]
        state = model.total, model.mean.compute(), model.norm.running_mean[0], torch.rand(())
        runs.append((logged, model.count, model.losses, model.node.vf.nfe, *map(float, state)))
    assert runs[0] == runs[1]
    assert callbacks[0].projection.loss < callbacks[0].projection.loss_before


def test_a_step_that_cannot_be_repeated_is_judged_by_the_recordings():
    class Once(Learner):
        def training_step(self, batch, index):
            assert self.training
            return super().training_step(batch, index)

    regularizer = TorusRegularizer(T, X)
    assert holds_phase(fit(Once(T, network(2, 32)), regularizer))
    assert regularizer.projection.loss < regularizer.projection.loss_before / 100


def test_a_solver_that_never_ends_on_the_new_weights_is_cut_short():
    node = neural_ode(network(2, 32), "dopri5")
    broken = {name: math.nan * value for name, value in read(node).items()}
    losses = guard.compare(
        lambda: node.trajectory(X[:, 0], T).sum(), node, node, read(node), broken
    )
    assert losses.clearly_worse
    assert all(weight.isfinite().all() for weight in node.parameters())


def test_a_descending_t_span_turns_the_right_way_and_is_not_made_to_repel():
    regularizer = TorusRegularizer()
    model = Learner(T.flip(0), network(2, 32))
    fit(model, regularizer, data=loader(X.flip(1), 32), max_steps=60)
    start = X[:, 0].double()
    assert (regularizer.torus.forecast(start, T) - CIRCLE.forecast(start, T)).abs().max() < 0.01
    assert regularizer.projection.method == "refinement"
    assert miss(model.node.trajectory, horizon=-0.1 * torch.arange(60)) < GOOD


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.drive = nn.Sequential(nn.Linear(3, 2), network(2, 32)), None

    def forward(self, x):
        return self.net(torch.cat([x, self.drive], 1))


def test_an_input_that_is_stored_on_the_field_is_named():
    with pytest.raises(ValueError, match=r"input that is stored .* in \['drive'\]"):
        fit(Learner(T, Conditioned()), TorusRegularizer(T, X))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(run, "identify"), (run.Collection, "add"), (Projector, "__call__"), (guard, "compare")],
)
def test_under_the_variable_no_failure_of_ours_ends_a_run(monkeypatch, owner, name):
    plain = fit(learner(), validate=True)
    monkeypatch.setenv("TORCHDYN_TORUS", "regularizer,monitor")
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    monkeypatch.setattr("torchdyn_torus.plugins.monitor.survey", lambda *_: 1 / 0)
    with pytest.warns(NoTorusWarning, match="ZeroDivisionError"):
        assert same(fit(learner(), validate=True), plain)
