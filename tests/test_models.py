"""The regulariser on the models that people write."""

import math

import lightning
import pytest
import pytorch_lightning
import torch
import torchdiffeq
import torchode
from torch import nn
from torchdyn.core import MultipleShootingLayer, NeuralODE, NeuralSDE, ODEProblem
from torchdyn.core.defunc import SDEFunc
from torchdyn.nn import DataControl, DepthCat

from torchdyn_torus import (
    NormalFrameMonitor,
    SolverWarning,
    TorusRegularizer,
    find_torus,
    normal_frame,
    project,
)

from cycle import CIRCLE, GOOD, HORIZON, T, X, fit, holds_phase, learner, miss
from training import Learner, loader, network, neural_ode, trainer


class Solving(Learner):
    """`forward` and not `trajectory`, which ignores the sensitivity."""

    def loss(self, x):
        return (self.node(x[:, 0], self.times)[1].transpose(0, 1) - x).square().mean()


class OfTimeAndState(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network(2, 32)

    def forward(self, t, x, args=None):
        return self.net(x)


class Wrapped(OfTimeAndState):
    def forward(self, x):
        return self.net(x)


def layered(*middle):
    return nn.Sequential(nn.Linear(2, 64), *middle, nn.Linear(64, 2))


def test_plain_training_does_not_pass_these_tests():
    assert miss(fit(learner()).node.trajectory) > 10 * GOOD


@pytest.mark.parametrize(
    "build",
    [
        learner,
        lambda: Solving(T, network(2, 32), sensitivity="adjoint"),
        lambda: Learner(T, OfTimeAndState()),
        lambda: Learner(T, layered(nn.ReLU(), nn.Linear(64, 64), nn.ReLU())),
        lambda: Learner(T, layered(nn.BatchNorm1d(64), nn.Tanh(), nn.Dropout(0.2))),
    ],
    ids=["autograd", "adjoint", "t and x", "ReLU", "norm and dropout"],
)
@pytest.mark.device
def test_a_field_holds_phase(build):
    monitor = NormalFrameMonitor()
    assert holds_phase(fit(build(), TorusRegularizer(), monitor))
    assert monitor.history[-1].status == "attracting"


def test_a_second_order_field_holds_phase():
    x = X * torch.tensor([1.0, 2.0])  # Position and velocity.
    net = nn.Sequential(*network(2, 32)[:-1], nn.Linear(32, 1))
    model = fit(Learner(T, net, order=2), TorusRegularizer(T, x), data=loader(x))
    scale = torch.tensor([1.0, 2.0])
    assert miss(lambda start, t: model.node.trajectory(start * scale, t) / scale) < GOOD


def test_a_field_with_an_integral_loss_holds_phase():
    class Integrating(Learner):
        def loss(self, x):
            path = self.node(nn.functional.pad(x[:, 0], (1, 0)), self.times)[1]
            return (path[..., 1:].transpose(0, 1) - x).square().mean() + path[-1, :, 0].mean()

    monitor = NormalFrameMonitor()
    model = Integrating(T, network(2, 32), integral_loss=lambda t, x: 1e-3 * x.square().sum(1))
    node = fit(model, TorusRegularizer(), monitor).node
    assert miss(lambda x, t: node.trajectory(nn.functional.pad(x, (1, 0)), t)[..., 1:]) < GOOD
    assert monitor.history[-1].status == "attracting"


def test_frozen_parameters_stay_frozen():
    model = learner()
    frozen = model.net[0].requires_grad_(False).weight.clone()
    assert holds_phase(fit(model, TorusRegularizer(torus=CIRCLE)))
    assert torch.equal(model.net[0].weight, frozen)


def test_float64():
    assert holds_phase(fit(learner(), TorusRegularizer(), precision="64-true"))


def test_a_nested_neural_ode_is_found():
    class Nested(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"inner": nn.Sequential(learner())})

        def training_step(self, batch):
            return self.parts["inner"][0].loss(batch[0])

        configure_optimizers = Learner.configure_optimizers
        anneal_over = None

    assert holds_phase(fit(Nested(), TorusRegularizer()).parts["inner"][0])


def test_the_neural_ode_can_be_the_lightning_module():
    class Itself(NeuralODE):
        def training_step(self, batch):
            return (self.trajectory(batch[0][:, 0], T).transpose(0, 1) - batch[0]).square().mean()

        configure_optimizers = Learner.configure_optimizers
        anneal_over = None

    node = Itself(OfTimeAndState(), solver="rk4")
    assert miss(fit(node, TorusRegularizer(), host=pytorch_lightning).trajectory) < GOOD


@pytest.mark.parametrize("options", [{}, {"loss": {}}], ids=["projected", "with the loss"])
def test_a_compiled_field_holds_phase(options):
    monitor, field = NormalFrameMonitor(), torch.compile(Wrapped(), backend="aot_eager")
    model = fit(Learner(T, field), TorusRegularizer(**options), monitor, max_steps=3)
    assert holds_phase(model)
    assert monitor.history[-1].status == "attracting"


def test_a_bare_ode_problem_holds_phase_and_is_warned_of_its_tolerance():
    model = Solving(T, network(2, 32))
    model.node = ODEProblem(model.net, "dopri5", atol=1e-3, rtol=1e-3)
    with pytest.warns(SolverWarning):
        fit(model, TorusRegularizer())
    assert miss(lambda x, t: model.node(x, t)[1]) < GOOD


def test_a_multiple_shooting_layer_holds_phase():
    model, monitor = Solving(T, network(2, 32)), NormalFrameMonitor()
    model.node = MultipleShootingLayer(model.net, "mszero")
    fit(model, TorusRegularizer(T, X), monitor)
    assert miss(neural_ode(model.net).trajectory) < GOOD
    assert monitor.history[-1].status == "attracting"


def travelling_wave(phases, t):
    """Two channels on a ring of three cells, (batch, time, 2, 3)."""
    theta = phases[:, None, None] + 2 * t[:, None] + math.tau * torch.arange(3) / 3
    return torch.stack([theta.cos(), theta.sin()], 2)


@pytest.mark.parametrize("given", [False, True], ids=["collected", "given"])
def test_a_convolutional_field_on_a_grid_holds_phase(given):
    ring = nn.Conv1d(2, 24, 3, padding=1, padding_mode="circular")
    net = nn.Sequential(ring, nn.Tanh(), nn.Conv1d(24, 2, 1))
    x = travelling_wave(math.tau * torch.rand(64), T) + 0.002 * torch.randn(64, 9, 2, 3)
    regularizer, monitor = TorusRegularizer(*(T, x) * given), NormalFrameMonitor()
    node = fit(Learner(T, net), regularizer, monitor, data=loader(x), max_steps=2).node
    truth = travelling_wave(torch.arange(3.0), HORIZON)
    assert (node.trajectory(truth[:, 0], HORIZON).transpose(0, 1) - truth).abs().max() < GOOD
    assert monitor.history[-1].status == "attracting"
    if given:
        assert regularizer.fit.predict(T).shape == x.shape
        torus = find_torus(node, truth[0, 0], state_shape=(2, 3))
        assert normal_frame(node, torus, state_shape=(2, 3)).attracting
        assert project(node, torus, state_shape=(2, 3)).succeeded


def by_torchdiffeq(field, start, t):
    return torchdiffeq.odeint(field, start, t.to(start), rtol=1e-6, atol=1e-6)


def by_torchode(field, start, t):
    controller = torchode.IntegralController(atol=1e-6, rtol=1e-6)
    times = t.to(start).expand(len(start), -1)
    return torchode.solve_ivp(field, start, times, controller=controller).ys.transpose(0, 1)


@pytest.mark.parametrize("solve", [by_torchdiffeq, by_torchode])
def test_a_plain_module_under_another_library_is_passed_by_name(solve):
    class Other(Learner):
        def __init__(self):
            lightning.LightningModule.__init__(self)
            self.field, self.anneal_over = OfTimeAndState(), None

        def loss(self, x):
            return (solve(self.field, x[:, 0], T).transpose(0, 1) - x).square().mean()

    with pytest.raises(ValueError, match='field="net"'):
        fit(Other(), TorusRegularizer(T, X))
    monitor = NormalFrameMonitor(field="field")
    model = fit(Other(), TorusRegularizer(T, X, field="field"), monitor)
    assert miss(lambda start, t: solve(model.field, start, t)) < GOOD
    assert monitor.history[-1].frequency_drift < 1e-3


def with_sde():
    model = learner()
    model.node = SDEFunc(network(2), network(2))
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Learner(T, nn.Sequential(DepthCat(1), nn.Linear(3, 2))), "forcing="),
        (lambda: Learner(T, nn.Sequential(DataControl(), nn.Linear(4, 2))), "Remove DataControl"),
        (with_sde, "neural SDE"),
    ],
    ids=["DepthCat", "DataControl", "SDE"],
)
@pytest.mark.parametrize("source", [{"torus": CIRCLE}, {}], ids=["given", "collected"])
def test_a_field_that_can_hold_no_torus_is_refused_before_training(build, message, source):
    runner = trainer(TorusRegularizer(**source), max_steps=4)
    with pytest.raises(ValueError, match=message):
        runner.fit(build(), loader(X, 16))
    assert runner.global_step == 0


def test_torchdyns_own_neural_sde_cannot_be_built():
    with pytest.raises((TypeError, NotImplementedError)):
        NeuralSDE(network(2), network(2))
