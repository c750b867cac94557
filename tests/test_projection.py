import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torchdyn.nn import DepthCat

from torchdyn_torus import NoTorusError, ProjectionWarning, Torus, fit_torus, project
from torchdyn_torus.fields import Field, runge_kutta
from torchdyn_torus.torus.projecting import kernel, tube

from forecast import torus_alone
from systems import STEP, SYSTEMS, forecast_error, record, rotors
from training import network, neural_ode


def flat(module):
    return parameters_to_vector(module.parameters()).detach().clone()


class Tangled(nn.Module):
    """Every way for a weight to escape the short form of the kernel."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.tied = nn.Linear(2, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm, self.last = nn.LayerNorm(32), nn.Linear(32, 2, bias=False)
        self.unused, self.gain = nn.Linear(3, 3), nn.Parameter(torch.tensor(1.0))
        self.first.bias.requires_grad_(False)

    def forward(self, t, x, args=None):
        hidden = self.twice(self.twice(self.first(x).tanh_()).tanh())
        hidden = self.norm(self.tied(hidden) + hidden @ self.tied.weight).tanh()
        return self.gain * self.last(hidden)


@pytest.mark.parametrize("block", [kernel.BLOCK, 7000])
def test_the_kernel_is_the_dense_gram_matrix(block, monkeypatch):
    monkeypatch.setattr(kernel, "BLOCK", block)
    field = Field(Tangled().double())
    states, directions = torch.randn(2, 10, 2, dtype=torch.float64)
    rows = kernel.Kernel(field, states).rows(states, directions)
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


@pytest.mark.parametrize("step", [None, 0.4])
def test_the_lock_holds_phase_for_a_hundred_cycles(circle, step):
    net = network(2)
    project(net, circle, step=step)
    with torch.no_grad():
        end = runge_kutta(net, circle(torch.zeros(1, 1)), step or 0.1, round(420 / (step or 0.1)))
    assert (end - circle(torch.tensor([[1.5 * 420]]))).norm() < 0.02


@pytest.mark.parametrize(
    "build",
    [
        Tangled,
        lambda: network(2).double(),
        lambda: neural_ode(network(2)),
        lambda: nn.Sequential(nn.Linear(2, 128), nn.ReLU(inplace=True), nn.Linear(128, 2)),
        lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), network(2)),
    ],
    ids=["tangled", "float64", "NeuralODE", "ReLU", "norm and dropout"],
)
def test_any_module_is_projected_and_otherwise_untouched(circle, build):
    module = build()
    fixed = [*module.buffers(), *(p for p in module.parameters() if not p.requires_grad)]
    copies, state = [value.clone() for value in fixed], torch.get_rng_state()
    assert project(module, circle).distance < 0.01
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


def test_it_works_inside_validation(circle):
    net = network(2)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert project(net, circle).distance < 0.01


def test_a_field_that_holds_the_torus_is_left_alone(circle):
    net = network(2)
    project(net, circle)
    before = flat(net)
    assert project(net, circle).steps == 0
    assert_close(flat(net), before, atol=1e-5, rtol=0)


def test_kept_states_keep_their_velocities(circle):
    far = 2.5 * circle(math.tau * torch.rand(200, 1))
    changes = []
    for keep in (None, far):
        net = network(2)
        before = net(far)
        project(net, circle, keep=keep)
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
