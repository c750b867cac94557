"""A field with physics in it is refined on the data, and keeps its own behaviour elsewhere."""

import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torchdyn.models import HNN, LNN

from torchdyn_torus import (
    NormalFrameMonitor,
    NoTorusWarning,
    ProjectionWarning,
    TorusRegularizer,
    project,
    regularize,
)
from torchdyn_torus.data.recordings import read
from torchdyn_torus.fields import Field
from torchdyn_torus.fields.structure import structure
from torchdyn_torus.projection.smoother import Smoother
from torchdyn_torus.projection.trajectories import Trajectories

from cycle import CIRCLE, GOOD, Spring, T, X, fit, holds_phase, miss
from systems import STEP, duffing, orbits, rossler, van_der_pol
from training import Learner, loader, network, neural_ode


class Formula(nn.Module):
    """`rule(x, constants, net)`, with a network that starts near zero."""

    def __init__(self, rule, constants=(), size=2):
        super().__init__()
        self.rule, self.net = rule, network(size, 16)
        self.constants = nn.Parameter(torch.tensor(constants)) if constants else None
        self.net[-1].weight.data *= 0.01
        self.net[-1].bias.data *= 0

    def forward(self, x):
        return self.rule(x, self.constants, self.net)


class Energy(nn.Module):
    """A quadratic form, and a small network beside it."""

    def __init__(self, *diagonal):
        super().__init__()
        self.diagonal = nn.Parameter(torch.tensor(diagonal))
        self.rest = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return (self.diagonal * x.square()).sum(-1, keepdim=True) / 2 + 0.01 * self.rest(x)


def second_order(acceleration, x):
    return torch.stack([x[:, 1], acceleration], 1)


def damped_gradient(x, constants, net):
    """A port-Hamiltonian field that neither turns gradients on nor keeps its argument's graph."""
    x = x.detach().requires_grad_()
    energy = x.square().sum() * 0.9 + net(x)[:, 0].sum()
    (slope,) = torch.autograd.grad(energy, x, create_graph=True)
    return torch.stack([slope[:, 1], -slope[:, 0] - net(x)[:, 1] * slope[:, 1]], 1)


def noisy(field, starts, samples, noise=0.01):
    x = orbits(field, torch.tensor(starts).double(), samples)
    return STEP * torch.arange(samples), (x + noise * torch.randn(x.shape)).float()


def error(model, field, starts, samples):
    truth = orbits(field, torch.tensor(starts).double(), samples)
    return float((orbits(model, truth[:, 0].float(), samples, 1) - truth).square().mean().sqrt())


@pytest.mark.parametrize(
    ("build", "found"),
    [
        (lambda: network(2), None),
        (lambda: nn.Sequential(nn.BatchNorm1d(2), network(2), nn.PReLU()), None),
        (lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(2, 2)), network(2)), None),
        (lambda: neural_ode(nn.Sequential(network(2), nn.Linear(2, 1)), order=2), None),
        (lambda: Formula(lambda x, _, net: 30 * net((x - 5) / 20) - x), None),
        (lambda: Formula(lambda x, gain, net: gain * net(x), (1.0,)), None),
        (lambda: Formula(lambda x, _, net: second_order(0 * x[:, 0], x) + net(x)), None),
        (Spring, "learnable constants"),
        (
            lambda: Formula(lambda x, k, net: x * (1 + x @ k) + net(x), [[0.0, 1], [1, 0]]),
            "constants",
        ),
        (lambda: Formula(lambda x, _, net: x @ net[0].weight[:2].inverse()), "only for some"),
        (lambda: Formula(lambda x, k, net: k * x**3 + net(x), (0.0,)), "learnable constants"),
        (lambda: Formula(lambda x, _, net: duffing(0)(x) + net(x)), "nonlinear terms"),
        (lambda: Formula(lambda x, _, net: second_order(net(x)[:, 0] - x[:, 0], x)), "oscillation"),
        (lambda: nn.Linear(2, 2), "no hidden layer"),
        (lambda: Formula(lambda x, _, net: second_order(net(x[:, [0, 0]])[:, 0], x)), "divergence"),
        (lambda: HNN(network(2)), "energy"),
        (lambda: Formula(damped_gradient), "energy"),
    ],
)
def test_plain_networks_are_told_from_fields_that_know_something(build, found):
    field = Field(build())
    before = field.copy_weights()
    named = structure(field, CIRCLE(torch.arange(16.0)[:, None]))
    assert named is None if found is None else found in named
    assert found or structure(field, 100 + torch.tensor([300, 0.02]) * torch.randn(16, 2)) is None
    assert_close(field.copy_weights(), before, atol=0, rtol=0)


def test_the_likelihood_is_that_of_the_dense_gaussian():
    matrix = torch.tensor([[-0.1, 2.0], [-1.0, 0.0]], dtype=torch.float64)
    field = Field(lambda x: x @ matrix.T)
    t, x = noisy(field, [[1.0, 0], [0, 2]], 6, noise=0.1)
    data = Trajectories(field, read(t / 2, x)[0], None)
    smoother = Smoother.first(field, data)
    steps, size = smoother.defects.shape
    links = torch.zeros(steps, size, *smoother.states.shape, dtype=torch.float64)
    links[range(steps), :, data.left], links[range(steps), :, data.left + 1] = (
        smoother.flows,
        -torch.eye(size).double(),
    )
    links, variances = (
        links.reshape(steps * size, -1),
        (smoother.noise / smoother.weights).flatten(),
    )
    covariance = links * variances @ links.T + (smoother.process * data.gaps).flatten().diag()
    defects = smoother.defects.flatten()
    pulls = torch.linalg.solve(covariance, defects)
    assert smoother.deviance == pytest.approx(float(defects @ pulls + covariance.logdet()))
    expected = smoother.states.flatten() - variances * (pulls @ links)
    assert_close(smoother.smoothed(smoother.innovations).flatten(), expected)


def lienard(x, k, net):
    return second_order(k[0] * (1 - x[:, 0] ** 2) * x[:, 1] - k[1] * x[:, 0], x) + 0.1 * net(x)


def test_the_constants_are_found_and_the_physics_still_holds_off_the_orbit():
    model, truth = Formula(lienard, (1.2, 0.8)), van_der_pol(1.5)
    report = regularize(model, *noisy(truth, [[2.0, 0]], 300))
    assert (report.method, report.imposed_rate) == ("refinement", None)
    assert model.constants.tolist() == pytest.approx([1.5, 1], abs=0.02)
    assert error(model, truth, [[2.0, 0]], 1000) < 0.05
    assert error(model, truth, [[0.3, 0.3], [3, 1]], 100) < 0.05


def spring(x, k, net):
    return second_order(-k[0] * x[:, 0] - k[1] * x[:, 0] ** 3 - k[2] * x[:, 1], x) + 0.1 * net(x)


@pytest.mark.parametrize("damping", [0, 0.2], ids=["a family", "a decay"])
def test_data_with_no_attractor_is_refined_on(damping):
    model, truth = Formula(spring, (1.7, 1.3, 0.1)), duffing(damping)
    regularize(model, *noisy(truth, [[1.2, 0], [0.6, 0]], 200))
    assert error(model, truth, [[0.9, 0], [1.4, 0]], 400) < 0.03


def test_chaos_gives_its_constants():
    def rule(x, k, net):
        a, b, c = x.unbind(-1)
        return 1.5 * torch.stack([-b - c, a + k[0] * b, 0.04 + c * (5 * a - k[1])], -1)

    model = Formula(rule, (0.1, 5.0))
    regularize(model, *noisy(rossler, [[1.0, 0, 0]], 1000, noise=0.003))
    assert model.constants.tolist() == pytest.approx([0.2, 5.7], rel=0.01)


def test_kicks_to_the_state_do_not_bias_the_constants():
    truth, path = van_der_pol(1.5), [torch.tensor([[2.0, 0]])]
    for _ in range(1500):
        path.append(orbits(truth, path[-1], 2)[:, 1] + 0.03 * torch.randn(1, 2))
    model = Formula(lienard, (1.2, 0.8))
    regularize(model, STEP * torch.arange(1501), torch.cat(path) + 0.01 * torch.randn(1501, 2))
    assert model.constants.tolist() == pytest.approx([1.5, 1], abs=0.04)


def test_gaps_wild_values_and_units_do_not_matter():
    t, x = noisy(van_der_pol(1.5), [[2.0, 0]], 600)
    kept = torch.rand(600) < 0.6
    x[torch.rand(x.shape) < 0.2], x[0, ::97, 0] = math.nan, 40.0
    model = Formula(lambda x, k, net: 5 * lienard((x - 300) / 50, k, net), (1.2, 0.8))
    regularize(model, 10 * t[kept].double() + 1e6, 300 + 50 * x[:, kept])
    assert model.constants.tolist() == pytest.approx([1.5, 1], abs=0.02)


def test_the_constants_are_those_of_the_solvers_own_steps():
    # Euler's step is exactly a rotation by 2h for this matrix, and for no other.
    model, h = nn.Linear(2, 2, bias=False), 0.1
    cos, sin = math.cos(2 * h), math.sin(2 * h)
    regularize(neural_ode(model, "euler"), T, X)
    assert_close(
        model.weight, torch.tensor([[cos - 1, sin], [-sin, cos - 1]]) / h, atol=3e-3, rtol=0
    )


def test_a_forced_field_is_refined_at_its_own_times():
    class Driven(nn.Module):
        def __init__(self):
            super().__init__()
            self.k = nn.Parameter(torch.tensor([0.7, 0.3, 0.8]))

        def forward(self, t, x):
            push = self.k[2] * (2 * t).cos().reshape(-1)
            return second_order(push - self.k[0] * x[:, 0] - self.k[1] * x[:, 1], x)

    t = 500 + STEP * torch.arange(200).double()
    response = (2j * t).exp() / (1 - 4 + 2j * 0.5)
    free = (complex(-0.25, math.sqrt(15) / 4) * (t - 500)).exp()
    x = torch.stack([response + free, 2j * response + complex(-0.25, math.sqrt(15) / 4) * free], 1)
    model = Driven()
    regularize(model, t, x.real + 1e-3 * torch.randn(200, 2), forcing=2)
    assert model.k.tolist() == pytest.approx([1, 0.5, 1], abs=0.01)


@pytest.mark.parametrize("source", [{"t": T, "x": X}, {"torus": CIRCLE}, {}], ids=str)
def test_the_callback_refines_and_logs(source):
    regularizer = TorusRegularizer(**source)
    model = fit(Learner(T, Spring()), regularizer)
    assert holds_phase(model)
    assert regularizer.projection.method == "refinement"
    assert model.trainer.callback_metrics["torus/residual"] < 0.01


@pytest.mark.parametrize(
    "build",
    [lambda: HNN(Energy(1.8, 1.9)), lambda: Formula(damped_gradient)],
    ids=["HNN", "port-Hamiltonian"],
)
def test_a_field_that_differentiates_holds_phase(build):
    model = fit(Learner(T, build()), TorusRegularizer(), data=loader(X.clone(), 32))
    assert miss(torch.enable_grad()(model.node.trajectory)) < GOOD


def test_an_lnn_is_refined():
    model, t = LNN(Energy(-3.5, 1.0)), STEP * torch.arange(40)
    regularize(model, t, torch.stack([(2 * t).cos(), -2 * (2 * t).sin()], 1))
    assert_close(model(torch.eye(2)), torch.tensor([[0, -4.0], [1, 0]]), atol=0.02, rtol=0)


def test_a_positive_rate_imposes_attraction_on_physics():
    monitor = NormalFrameMonitor()
    assert holds_phase(fit(Learner(T, Spring()), TorusRegularizer(rate=0.7), monitor))
    assert float(monitor.history[-1].exponents) == pytest.approx(-0.7, abs=0.1)


def test_a_field_that_differentiates_can_be_projected():
    assert project(Formula(damped_gradient), CIRCLE, rate=0.3, max_steps=40).distance < 0.01


def test_a_conservative_field_cannot_be_asked_to_attract():
    with pytest.raises(ValueError, match=r"HNN.*no attracting cycle"):
        regularize(HNN(Energy(1.8, 1.9)), T, X, rate=1)


def test_a_rate_of_0_imposes_nothing():
    regularizer = TorusRegularizer(T, X, rate=0)
    fit(Learner(T, network(2, 32)), regularizer, max_steps=40)
    report = regularizer.projection
    assert (report.method, report.imposed_rate) == ("refinement", None)
    assert report.loss < report.loss_before / 10


def test_a_latent_field_with_physics_is_left_to_train():
    with pytest.warns(NoTorusWarning, match="learnable constants"):
        fit(Learner(T, Spring()), callback := TorusRegularizer(T, X, encode=lambda t, x: x[:, 0]))
    assert callback.projection is None


def test_weights_that_are_not_finite_are_reported():
    model = Spring()
    model.stiffness.data.fill_(math.nan)
    with pytest.warns(ProjectionWarning, match="did not diverge"):
        assert not regularize(model, T, X).succeeded


@pytest.mark.parametrize(
    ("build", "x", "message"),
    [
        (Spring, torch.ones(9, 2), "do not move"),
        (lambda: nn.Linear(300, 300), torch.randn(9, 300), "the limit is 256"),
    ],
)
def test_data_that_cannot_refine_a_field_is_reported(build, x, message):
    with pytest.warns(ProjectionWarning, match=message):
        assert not regularize(build(), T, x).succeeded


MILLION = """
import resource, torch
from torch import nn
from cycle import Spring, T, X
from torchdyn_torus import regularize
from training import network

model = Spring()
model.rest = network(2, 1000)
report = regularize(model, T, X[::4], max_steps=3)
print(report.residual / report.residual_before, resource.getrusage(0).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's unit")
def test_a_million_weights_fit_in_two_gigabytes():
    script = f"import sys; sys.path = {sys.path}\n{MILLION}"
    left, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    assert left < 0.1
    assert kilobytes < 2e6
