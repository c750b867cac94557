import math
import subprocess
import sys

import pytest
import torch
from rivals.scores import leading_exponents
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torchdyn.nn import DepthCat

from torchdyn_torus import (
    NoTorusError,
    ProjectionWarning,
    Torus,
    TorusRegularizer,
    fit_torus,
    project,
)
from torchdyn_torus.constraints import orbits, tube
from torchdyn_torus.fields import Field, runge_kutta
from torchdyn_torus.fields.stepping import Stepping
from torchdyn_torus.projection import gram

from forecast import torus_alone
from systems import STEP, SYSTEMS, forecast_error, record, rotors
from training import Learner, loader, network, neural_ode, trainer


def flat(module):
    return parameters_to_vector(module.parameters()).detach().clone()


def curved(channels, frequencies):
    """Each angle's circle, and smooth functions of those in all the other channels."""
    generator, plane = torch.Generator().manual_seed(0), 2 * len(frequencies)
    mixing = torch.randn(plane, channels - plane, generator=generator).double() / plane**0.5
    shifts = torch.randn(channels - plane, generator=generator)

    def embedding(theta):
        circles = torch.cat([theta.cos(), theta.sin()], 1)
        return torch.cat([circles, 2 * (1.5 * circles @ mixing + shifts / 2).sin()], 1)

    return Torus.from_function(embedding, frequencies, tolerance=1e-3)


def slowest_rate(net, torus):
    """From the Lyapunov exponents of long orbits, which share no code with the projection."""
    start = torus(math.tau * torch.rand(4, torus.dim).double())
    return -float(leading_exponents(net.double(), start, torus.dim + 1, 400).min())


class Tangled(nn.Module):
    """Every way for a weight to escape the short form of the kernel."""

    def __init__(self, size=2):
        super().__init__()
        self.first, self.last = nn.Linear(size, 32), nn.Linear(32, size, bias=False)
        self.twice, self.tied, self.norm = nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32)
        self.unused, self.gain = nn.Linear(3, 3), nn.Parameter(torch.tensor(1.0))
        self.first.bias.requires_grad_(False)

    def forward(self, t, x, args=None):
        hidden = self.twice(self.twice(self.first(x).tanh_()).tanh())
        hidden = self.norm(self.tied(hidden) + hidden @ self.tied.weight).tanh()
        return self.gain * self.last(hidden)


@pytest.mark.parametrize("block", [gram.BLOCK, 7000])
def test_the_short_form_is_the_dense_gram_matrix(block, monkeypatch):
    monkeypatch.setattr(gram, "BLOCK", block)
    field = Field(Tangled().double())
    states, directions = torch.randn(2, 10, 2, dtype=torch.float64)
    rows = gram.Gram(field, states).rows(states, directions)
    weights = list(field.weights.values())
    slopes = [
        torch.autograd.grad(field(x[None])[0] @ u, weights, materialize_grads=True)
        for x, u in zip(states, directions, strict=True)
    ]
    jacobian = torch.stack([parameters_to_vector(slope) for slope in slopes])
    assert_close(rows.gram, jacobian @ jacobian.T)
    assert_close(parameters_to_vector(rows.pull(states[:, 0])), states[:, 0] @ jacobian)


def test_the_target_is_the_linearised_stuart_landau_field(clifford):
    around = tube.Tube(clifford, 1e-3, rate=1.0, forced=False)
    points, targets = around.draw(100, torch.Generator().manual_seed(0), 1.0, None)
    assert_close(targets, rotors(*clifford.frequencies.tolist())(points), atol=5e-6, rtol=0)


def test_an_untrained_network_forecasts_after_projection(clifford):
    net = network(4)
    result = project(net, clifford)
    assert result.succeeded
    assert result.residual < result.residual_before / 50
    assert forecast_error(SYSTEMS["two rotors"], net) < 0.01


@pytest.mark.parametrize("rate", [0.4, 2.0])
def test_orbits_approach_at_the_given_rate(circle, rate):
    net = network(2)
    assert project(net, circle, rate=rate, tolerance=1e-3).imposed_rate == rate
    with torch.no_grad():
        ends = runge_kutta(net, 1.05 * circle(torch.arange(6.0)[:, None]), 0.02 / rate, 50)
    assert float(ends.norm(dim=1).mean() - 1) == pytest.approx(0.05 / math.e, rel=0.1)


@pytest.mark.parametrize("stepping", [None, Stepping("rk4", 0.2)], ids=["exact", "steps"])
@pytest.mark.parametrize("slowest", [0.4, 0.07, -0.1])
def test_the_attraction_is_that_of_the_slowest_direction(slowest, stepping):
    rates = torch.tensor([1.0] * 29 + [slowest])
    field = Field(lambda x: torch.cat([rotors(1.5)(x[:, :2]), -rates * x[:, 2:]], 1))
    torus = Torus.from_function(
        lambda theta: torch.cat([theta.cos(), theta.sin(), 0 * theta.expand(-1, 30)], 1), [1.5]
    )
    around = tube.Tube(torus, 0.1, rate=1.0, forced=False)
    assert orbits.attraction(field, around, stepping) == pytest.approx(slowest, abs=0.06)


@pytest.mark.parametrize(
    ("channels", "frequencies", "step"),
    [(12, [1.1, 1.9], None), (32, [1.1, 1.9], STEP), (44, [1.5], STEP)],
)
def test_every_direction_of_many_attracts(channels, frequencies, step):
    torus, net = curved(channels, frequencies), network(channels)
    result = project(net, torus, step=step)
    assert slowest_rate(net, torus) > 0.6 * result.imposed_rate
    assert result.reached_rate == pytest.approx(slowest_rate(net, torus), rel=0.2)
    assert result.distance < 0.01


def test_a_network_too_narrow_for_its_state_is_told_how_wide_to_be():
    with pytest.warns(ProjectionWarning, match="15 directions.* at least 32 units"):
        project(network(16, 16), curved(16, [1.5]), step=STEP)


class Sluggish(nn.Module):
    """A network beside one more channel, which decays at the rate 0.1 whatever the weights."""

    def __init__(self, size):
        super().__init__()
        self.net = network(size)

    def forward(self, x):
        return torch.cat([self.net(x[:, :-1]), -0.1 * x[:, -1:]], 1)


@pytest.mark.parametrize("size", [2, 10])
@pytest.mark.parametrize("through", ["project", "the regulariser"])
def test_a_weak_attraction_is_reported_and_the_projected_weights_stay(size, through):
    inner, module = curved(size, [1.5]), Sluggish(size)
    rows = nn.functional.pad(inner.coefficients, (0, 1))
    torus = Torus.from_series(inner.frequencies, inner.wavevectors, rows)
    x = torus.forecast(torus(math.tau * torch.rand(8, 1)), STEP * torch.arange(21))
    model = Learner(STEP * torch.arange(21), module)
    with pytest.warns(ProjectionWarning, match=rf"rate of 0\.1, .* channels \[{size}\]"):  # noqa: PT031
        if through == "project":
            assert project(module, torus, step=STEP).succeeded
        else:
            trainer(TorusRegularizer(torus=torus), max_steps=1).fit(model, loader(x))
    assert model.loss(x) < 1e-3


def test_too_few_steps_are_named_as_a_cause():
    with pytest.warns(ProjectionWarning, match="max_steps=2,"):
        assert project(network(12), curved(12, [1.5]), max_steps=2).steps == 2


def test_a_lower_tolerance_gives_exact_forecasts_and_keeps_the_rate(clifford):
    net = network(4)
    result = project(net, clifford, step=STEP, tolerance=1e-5)
    assert forecast_error(SYSTEMS["two rotors"], net) < 2e-4
    assert slowest_rate(net, clifford) > 0.7 * result.imposed_rate


@pytest.mark.parametrize("step", [None, 0.4])
def test_the_lock_holds_phase_for_a_hundred_cycles(circle, step):
    net = network(2)
    project(net, circle, step=step)
    with torch.no_grad():
        end = runge_kutta(net, circle(torch.zeros(1, 1)), step or 0.1, round(420 / (step or 0.1)))
    assert (end - circle(torch.tensor([[1.5 * 420]]))).norm() < 0.02


@pytest.mark.parametrize("size", [2, 10])
@pytest.mark.parametrize(
    "build",
    [
        Tangled,
        lambda n: network(n).double(),
        lambda n: neural_ode(network(n)),
        lambda n: nn.Sequential(nn.Linear(n, 128), nn.ReLU(inplace=True), nn.Linear(128, n)),
        lambda n: nn.Sequential(nn.BatchNorm1d(n), nn.Dropout(), network(n)),
    ],
    ids=["tangled", "float64", "NeuralODE", "ReLU", "norm and dropout"],
)
def test_any_module_is_projected_and_otherwise_untouched(build, size):
    module, torus = build(size), curved(size, [1.5])
    fixed = [*module.buffers(), *(p for p in module.parameters() if not p.requires_grad)]
    copies, state = [value.clone() for value in fixed], torch.get_rng_state()
    assert project(module, torus).distance < 0.01
    assert all(map(torch.equal, fixed, copies))
    assert torch.equal(state, torch.get_rng_state())
    assert all(part.training and not getattr(part, "nfe", 0) for part in module.modules())
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_noisy_relaxation_cycle_is_followed_as_well_as_it_was_fitted():
    system, net = SYSTEMS["relaxation"], network(2)
    project(net, fit_torus(*record(system)).torus, step=STEP)
    assert forecast_error(system, net) < 1.3 * torus_alone(system, seed=0)


def test_the_lock_holds_over_hundreds_of_cycles(clifford):
    net = network(4, 32)
    project(net, clifford, step=0.25)
    start = clifford(math.tau * torch.rand(16, 2))
    with torch.no_grad():
        early = runge_kutta(net, start, 0.25, 100)
        late = runge_kutta(net, early, 0.25, 8000)
    turned = 2000 * clifford.frequencies
    lead = clifford.phase(late.double()) - clifford.phase(early.double()) - turned
    assert (lead.sin().mean(0) / turned).abs().max() < 5e-6


@pytest.mark.parametrize("size", [2, 10])
def test_it_works_inside_validation(size):
    net, torus = network(size), curved(size, [1.5])
    with torch.inference_mode(), torch.autocast("cpu"):
        assert project(net, torus).distance < 0.01


@pytest.mark.parametrize("size", [2, 10])
def test_a_field_that_holds_the_torus_is_left_alone(size):
    net, torus = network(size), curved(size, [1.5])
    project(net, torus)
    before = flat(net)
    assert project(net, torus).steps == 0
    assert_close(flat(net), before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [2, 10])
def test_kept_states_keep_their_velocities(size):
    torus = curved(size, [1.5])
    far = 2.5 * torus(math.tau * torch.rand(200, 1))
    changes = []
    for keep in (None, far):
        net = network(size)
        before = net(far)
        project(net, torus, keep=keep)
        changes.append((net(far) - before).norm())
    assert changes[1] < changes[0] / 10


def test_a_failure_restores_the_weights(circle):
    net = nn.Linear(2, 2)  # No linear field has an attracting cycle.
    before = flat(net)
    with pytest.warns(ProjectionWarning, match="wider or deeper"):
        assert not project(net, circle).succeeded
    assert torch.equal(flat(net), before)


def test_a_field_of_nan_is_a_failure(circle):
    net = network(2)
    nn.init.constant_(net[0].weight, math.nan)
    with pytest.warns(ProjectionWarning, match="NaN"):
        project(net, circle)


def test_a_torus_that_meets_itself_is_refused():
    eight = Torus.from_function(lambda theta: torch.cat([theta.sin(), (2 * theta).sin()], 1), [1])
    with pytest.raises(NoTorusError, match="Add channels"):
        project(network(2), eight)


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        (network(3), {}, r"must map \(batch, 2\)"),
        (nn.Linear(2, 3), {}, "returns shape"),
        (network(2).requires_grad_(False), {}, "no trainable"),
        (network(2).bfloat16(), {}, "float32"),
        (neural_ode(nn.Sequential(DepthCat(1), nn.Linear(3, 2))), {}, "depends on time"),
        (network(2), {"rate": -1}, "positive"),
    ],
)
def test_unusable_fields_name_the_cause(circle, field, options, message):
    with pytest.raises(ValueError, match=message):
        project(field, circle, **options)


MILLION = """
import resource, torch
from torch import nn
from torchdyn_torus import Torus, project

circle = Torus.from_function(lambda theta: torch.cat([theta.cos(), theta.sin()], 1), [1.5])
middle = {middle}
net = nn.Sequential(nn.Linear(2, 1000), nn.Tanh(), middle, nn.Tanh(), nn.Linear(1000, 2))
result = project(net, circle, max_steps={steps})
print(result.residual / result.residual_before, resource.getrusage(0).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's unit")
@pytest.mark.parametrize(
    ("middle", "steps"),
    [("nn.Linear(1000, 1000)", 100), ("type('Own', (nn.Linear,), {})(1000, 1000)", 3)],
    ids=["linear", "any module"],
)
def test_a_million_weights_fit_in_two_gigabytes(middle, steps):
    script = MILLION.format(middle=middle, steps=steps)
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    left, kilobytes = map(float, printed.split())
    assert left < 0.7
    assert kilobytes < 2e6
