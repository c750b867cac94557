"""`find_torus` and `normal_frame`, against closed forms, published values and long orbits."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchdyn_torus import NoTorusError, Torus, find_torus, normal_frame, project
from torchdyn_torus.fields import runge_kutta
from torchdyn_torus.geometry import spectral
from torchdyn_torus.stability import flowlines

from systems import NO_TORUS, SYSTEMS, rotors, settled, van_der_pol
from training import network, neural_ode

TWO = SYSTEMS["two rotors"].field


def with_linear_part(matrix):
    """A unit circle at the frequency 1.5, beside further channels with this constant matrix."""
    matrix = torch.tensor(matrix, dtype=torch.float64)
    return lambda x: torch.cat([rotors(1.5)(x[:, :2]), x[:, 2:] @ matrix.T], 1)


def twisted(x):
    """A cycle whose two normal directions, of rates −0.2 and −1, turn by half a turn a lap."""
    radius = x[:, :2].norm(dim=1)
    (cos, sin), out, up = (x[:, :2] / radius[:, None]).T, radius - 1, x[:, 2]
    d_out = -0.6 * out + 0.4 * (cos * out + sin * up) - up / 2
    d_up = -0.6 * up + 0.4 * (sin * out - cos * up) + out / 2
    return torch.stack([d_out * cos - x[:, 1], d_out * sin + x[:, 0], d_up], 1)


def rough_circle(size):
    def embedding(theta):
        rest = 0.03 * (2 * theta).cos().expand(-1, size - 2)
        return torch.cat([1.05 * theta.cos(), 0.95 * theta.sin(), rest], 1)

    return Torus.from_function(embedding, [1.4])


def normal_residual(field, torus, frame):
    """The largest entry of S at phases off any grid, by autograd alone."""
    theta = 7 * torch.rand(40, torus.dim, dtype=torch.float64)
    basis, turning = torch.func.jvp(frame.frame, (theta,), (torus.frequencies.expand_as(theta),))
    jacobians = torch.vmap(torch.func.jacrev(lambda x: field(x[None])[0]))(torus(theta))
    assert torch.linalg.svdvals(torch.cat([torus.tangents(theta), basis], -1)).min() > 1e-3
    return (jacobians @ basis - turning - basis @ frame.rates(theta)).abs().max()


def assert_exponents(field, torus, expected):
    frame = normal_frame(field, torus)
    miss = (frame.exponents - torch.tensor(expected, dtype=torch.float64)).abs().max()
    assert miss < 1e-6
    assert miss < frame.error + 1e-8 < 1e-3
    assert normal_residual(field, torus, frame) < 1e-6
    return frame


@pytest.mark.parametrize(
    ("name", "exponents"),
    [
        ("van der Pol", [-1.05937699]),
        ("two rotors", [-1, -1]),
        ("warped rotors", [-1, -1]),
        ("three rotors", [-1, -1, -1]),
    ],
)
def test_known_systems_from_one_state(name, exponents):
    system = SYSTEMS[name]
    torus = find_torus(system.field, 1.2 * settled(system, 1, 0)[0])
    assert torus.frequencies.tolist() == pytest.approx(system.frequencies, abs=1e-8)
    assert assert_exponents(system.field, torus, exponents).attracting


@pytest.mark.parametrize(("mu", "period"), [(3, 8.8590955), (10, 19.0783696)])
def test_the_published_period_of_a_relaxation_oscillation(mu, period):
    torus = find_torus(van_der_pol(mu), torch.tensor([1.0, 0]))
    assert float(torus.periods) == pytest.approx(period, abs=1e-6)


@pytest.mark.parametrize(
    ("field", "size", "exponents", "status"),
    [
        (with_linear_part([[-0.3, 4], [-1, -0.3]]), 4, [-0.3, -0.3, -1], "attracting"),
        (with_linear_part([[0.4, 1], [0, -2]]), 4, [0.4, -1, -2], "repelling"),
        (with_linear_part([[-40]]), 3, [-1, -40], "attracting"),
    ],
    ids=["complex pair", "saddle", "stiff"],
)
def test_kinds_of_normal_flow(field, size, exponents, status):
    torus = find_torus(field, rough_circle(size))
    assert assert_exponents(field, torus, exponents).status == status


def test_directions_that_flip_sign():
    assert_exponents(twisted, find_torus(twisted, torch.tensor([1.1, 0, 0.1])), [-0.2, -1])


def test_a_repelling_torus_from_a_state_near_it():
    torus = find_torus(lambda x: -TWO(x), torch.tensor([1.01, 0, 0, 0.99]))
    assert not assert_exponents(lambda x: -TWO(x), torus, [1, 1]).attracting


def test_exponents_do_not_depend_on_coordinates_in_32_dimensions(clifford):
    mixing = torch.eye(32) + 0.05 * torch.randn(32, 32).double()
    mixing = mixing * torch.logspace(-2, 3, 32)
    rates = -torch.linspace(1.5, 3, 28).double()

    def field(x):
        y = x @ mixing.inverse()
        return torch.cat([TWO(y[:, :4]), rates * y[:, 4:]], 1) @ mixing

    start = Torus.from_function(lambda theta: 1.03 * clifford(theta) @ mixing[:4], [1.01, 1.4])
    frame = normal_frame(field, find_torus(field, start))
    assert frame.exponents.tolist() == pytest.approx([-1, -1, *rates.tolist()], abs=1e-5)


def test_a_family_of_cycles_is_neutral():
    field = NO_TORUS["family"].field
    frame = normal_frame(field, find_torus(field, torch.tensor([1.0, 0])))
    assert (frame.status, frame.attracting) == ("neutral", False)
    with pytest.raises(NoTorusError, match="no invariant frame"):
        frame.frame(torch.zeros(1, 1))


def lorenz(x):
    a, b, c = x.T
    return torch.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], 1)


@pytest.mark.parametrize(
    ("field", "start", "message"),
    [
        (lorenz, torch.ones(3), "chaotic"),
        (NO_TORUS["decay"].field, torch.ones(2), "comes to rest"),
        (NO_TORUS["decay"].field, rough_circle(2), "no invariant torus near"),
        (lambda x: 0 * x, torch.ones(2), "comes to rest"),
        (lambda x: 1 + x * x, torch.ones(2), "infinity|blows up"),
        (lambda x: math.nan * x, torch.ones(2), "NaN"),
        (lambda x: math.nan * x, rough_circle(2), "NaN"),
    ],
)
def test_no_torus_is_an_error_with_its_reason(field, start, message):
    with pytest.raises(NoTorusError, match=message):
        find_torus(field, start)


def test_a_torus_that_is_not_invariant_has_no_exponents(circle):
    with pytest.raises(NoTorusError, match="find_torus"):
        normal_frame(van_der_pol(1), circle)


@pytest.mark.parametrize("dense", [flowlines.DENSE, 0])
@pytest.mark.parametrize("rate", [-0.7, 0.7])
def test_the_linear_solver_inverts_the_equation(dense, rate, monkeypatch):
    monkeypatch.setattr(flowlines, "DENSE", dense)
    omega = torch.tensor([1.0, 1.618]).double()
    smooth = spectral.resampled(torch.randn(3, 3, 3, 2, 2).double().movedim(2, -1), [20, 24])
    matrices, solution = 0.1 * smooth[..., 0] + rate * torch.eye(2), smooth[..., 1]
    forcing = spectral.along(solution, omega) - matrices @ solution
    assert_close(flowlines.Solver(matrices, omega)(forcing), solution, atol=5e-3, rtol=0)


def qr_along_an_orbit(field, start, step=0.05, laps=500):
    """All exponents, from finite differences of a batch of nearby orbits."""
    x, columns, growth = start, 1e-6 * torch.eye(len(start)).double(), []
    for _ in range(laps):
        ends = runge_kutta(field, torch.cat([x[None], x + columns.T]), step, 10)
        x, (columns, triangle) = ends[0], torch.linalg.qr((ends[1:] - ends[0]).T / 1e-6)
        columns = 1e-6 * columns
        growth.append(triangle.diagonal().abs().log() / (10 * step))
    window = torch.hann_window(laps - 50).double() ** 2
    return (window @ torch.stack(growth[50:]) / window.sum()).sort(descending=True).values


@torch.no_grad()
def test_a_network_agrees_with_a_long_orbit_and_keeps_its_dtype(clifford):
    node = neural_ode(net := network(4))
    project(node, clifford)
    torus = find_torus(node, clifford, tolerance=1e-7)
    frame = normal_frame(node, torus)
    assert (net[0].weight.dtype, node.vf.nfe) == (torch.float32, 0)
    # The two exponents are nearly equal, and an orbit takes long to tell them apart.
    expected = qr_along_an_orbit(net.double(), torus(torch.zeros(2).double()), 0.1, laps=4000)
    assert_close(frame.exponents, expected[2:], atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_relu_field_gets_exponents_within_their_error(circle):
    net = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 2))
    project(net, circle)
    torus = find_torus(lambda x: net(x), circle)
    frame = normal_frame(net, torus)
    expected = qr_along_an_orbit(net.double(), torus(torch.zeros(1).double()), 0.02)
    assert abs(frame.exponents[0] - expected[1]) < frame.error < 0.3


class Scaled(nn.Module):
    """A unit circle whose Jacobian has far more modes than the circle has."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(2, 2, bias=False)
        nn.init.eye_(self.scale.weight)

    def forward(self, x):
        pull = (1 - x.square().sum(1, keepdim=True)) * (2 + (9 * x[:, :1]).cos())
        return self.scale(pull * x + x.flip(1) * x.new_tensor([-1, 1]))


@torch.no_grad()
def test_a_frame_outlives_the_weights_that_it_was_measured_on():
    field = Scaled()
    circle = Torus.from_function(lambda theta: torch.cat([theta.cos(), theta.sin()], 1), [1])
    frame = normal_frame(field, circle)
    field.scale.weight.mul_(2)
    assert frame.residual < 1e-12
    assert frame.frame(torch.zeros(1, 1)).isfinite().all()
