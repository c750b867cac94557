"""The user's own solver holds phase, and the monitor measures what that solver does."""

import math
import warnings

import pytest
import torch
from torch import nn

from torchdyn_torus import NormalFrameMonitor, SolverWarning, TorusRegularizer, project
from torchdyn_torus.fields import Field
from torchdyn_torus.fields.stepping import Stepping
from torchdyn_torus.stability.report import survey

from cycle import CIRCLE, CLEAN, GOOD, T, fit, learner, miss
from systems import rotors
from training import Learner, loader, network, neural_ode


@pytest.mark.parametrize(("solver", "size"), [("euler", 0.2), ("midpoint", 0.4), ("rk4", 0.4)])
def test_coarse_steps_hold_phase_and_are_reported(solver, size):
    t = size * torch.arange(3)
    regularizer, monitor = TorusRegularizer(torus=CIRCLE, rate=1.0), NormalFrameMonitor()
    model = Learner(t, network(2, 32), solver=solver)
    fit(model, regularizer, monitor, data=loader(CIRCLE.forecast(CLEAN[:, 0], t)))
    assert miss(model.node.trajectory, horizon=size * torch.arange(300)) < 0.01
    assert f"{solver} steps of {size}" in repr(regularizer.projection)
    (report,) = monitor.history
    assert report.stepping == regularizer.projection.stepping
    assert report.frequency_drift < 1e-4
    assert float(report.exponents) == pytest.approx(-1, abs=0.1)


def test_the_step_can_be_an_argument():
    node = neural_ode(network(2, 32), "euler")
    assert project(node, CIRCLE, step=0.25).stepping == Stepping("euler", 0.25)
    assert miss(node.trajectory, horizon=0.25 * torch.arange(200)) < 0.01
    with pytest.raises(ValueError, match="together with the size"):
        TorusRegularizer(torus=CIRCLE, solver="euler")


def test_the_monitor_finds_the_circle_of_eulers_map(circle):
    # A step multiplies z by 1 + h(1 − r²)/2 + ihω, whose modulus is 1 on the invariant circle.
    h, omega = 0.2, 1.5
    real = math.sqrt(1 - (h * omega) ** 2)
    squared = 1 + 2 * (1 - real) / h
    report = survey(Field(rotors(omega)), Stepping("euler", h), [circle], None, 0)
    assert float(report.frequencies) == pytest.approx(math.asin(h * omega) / h, rel=1e-4)
    assert float(report.torus.spread[0]) == pytest.approx(math.sqrt(squared / 2), rel=1e-3)
    assert float(report.exponents) == pytest.approx(math.log(1 - h * squared * real) / h, rel=1e-3)


def test_uneven_steps_constrain_the_flow():
    t, regularizer = torch.tensor([0, 0.05, 0.2, 0.3]), TorusRegularizer(torus=CIRCLE)
    data = loader(CIRCLE.forecast(CLEAN[:, 0], t))
    assert miss(fit(Learner(t, network(2, 32)), regularizer, data=data).node.trajectory) < GOOD
    assert regularizer.projection.stepping is None
    with pytest.warns(SolverWarning, match="Euler solver errs"):
        fit(Learner(t, network(2, 32), solver="euler"), regularizer, data=data)


def test_steps_that_differ_between_batches_are_uneven():
    class Varying(Learner):
        def on_train_batch_start(self, batch, index):
            self.times = T * (1 + index / 10)

    regularizer = TorusRegularizer(torus=CIRCLE)
    fit(Varying(T, network(2, 32)), regularizer)
    assert regularizer.projection.stepping is None


def test_the_steps_are_those_that_training_ends_with():
    class Coarsening(Learner):
        def training_step(self, batch, index):
            stride = 1 + (self.global_step > 1)
            self.times = T[::stride]
            return self.loss(batch[0][:, ::stride])

    regularizer = TorusRegularizer(torus=CIRCLE)
    fit(Coarsening(T, network(2, 32), solver="euler"), regularizer, max_steps=10)
    assert regularizer.projection.stepping.size == pytest.approx(0.2)


@pytest.mark.parametrize(("tolerance", "warned"), [(1e-3, True), (1e-6, False)])
def test_an_adaptive_solver_is_warned_of_where_its_tolerance_loses_phase(tolerance, warned):
    model = learner(solver="dopri5", atol=tolerance, rtol=tolerance)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, TorusRegularizer(torus=CIRCLE))
    assert any(item.category is SolverWarning for item in caught) == warned
    assert (miss(model.node.trajectory, horizon=torch.tensor([0, 150.0])) > GOOD) == warned
    assert miss(model.node.trajectory) < GOOD


def test_steps_too_coarse_to_measure_are_a_status(circle):
    class Stiff(nn.Module):
        def forward(self, x):
            return 7 * rotors(0)(x) + 1.5 * x.flip(1) * torch.tensor([-1, 1])

    report = survey(Field(Stiff()), Stepping("euler", 0.2), [circle], None, 0)
    assert report.status == "not_found"
    assert "too coarse" in report.reason
