import math
import pickle

import pytest
import torch
from scipy.special import iv
from torch.testing import assert_close

from torchdyn_torus import Torus
from torchdyn_torus.geometry.embedding import obstruction


def doughnut(theta):
    ring = 2 + theta[..., 1].cos()
    return torch.stack(
        [ring * theta[..., 0].cos(), ring * theta[..., 0].sin(), theta[..., 1].sin()], -1
    )


@pytest.fixture(scope="module")
def torus():
    return Torus.from_function(doughnut, [1.0, 2.7])


def test_values_tangents_and_velocity_match_the_embedding(torus):
    theta = 7 * torch.rand(5, 3, 2, dtype=torch.float64)
    slopes = torch.vmap(torch.func.jacrev(doughnut))(theta.flatten(0, 1)).unflatten(0, (5, 3))
    assert_close(torus(theta), doughnut(theta))
    assert_close(torus.tangents(theta), slopes)
    assert_close(torus.velocity(theta), slopes @ torus.frequencies)
    assert torus.modes == (1, 1)


def test_coefficients_of_exp_cos_are_bessel_functions():
    torus = Torus.from_function(lambda theta: (3 * theta.cos()).exp(), [1.0])
    expected = 2 * torch.tensor(iv(torus.wavevectors[:, 0].numpy(), 3))
    assert_close(torus.coefficients[1::2, 0], expected)


def test_a_high_mode_is_not_taken_for_its_alias():
    assert Torus.from_function(lambda theta: (17 * theta).cos(), [1.0]).modes == (17,)


def test_phase_is_that_of_the_nearest_point(clifford):
    theta = math.tau * torch.rand(50, 2, dtype=torch.float64)
    radii = (0.8 + 0.4 * torch.rand(50, 2)).repeat_interleave(2, 1)
    assert_close(clifford.phase(radii * clifford(theta)), theta, atol=1e-6, rtol=0)


def test_a_missing_state_has_no_phase(circle):
    assert circle.phase(torch.tensor([[math.nan, 0], [0, 1]])).isnan().tolist() == [[True], [False]]


def test_forecast_starts_at_the_first_time_and_keeps_the_dtype(torus):
    theta, t = torch.rand(4, 2), 5 + torch.arange(9.0)
    expected = doughnut(theta[:, None] + (t - 5)[:, None] * torch.tensor([1.0, 2.7]))
    assert_close(torus.forecast(doughnut(theta), t), expected, atol=1e-4, rtol=0)


def test_a_blank_torus_loads_any_modes(torus, tmp_path):
    torch.save(torus.state_dict(), tmp_path / "torus.pt")
    blank = Torus([5.0, 6.0], 3, modes=(4, 2))
    blank.load_state_dict(torch.load(tmp_path / "torus.pt", weights_only=True))
    theta = torch.rand(3, 2)
    for copy in (blank, pickle.loads(pickle.dumps(torus))):
        assert torch.equal(copy.velocity(theta), torus.velocity(theta))


def test_gradients_reach_the_coefficients():
    torus = Torus([1.0], 1, modes=1)
    torus(torch.tensor([[0.5]], dtype=torch.float64)).sum().backward()
    assert torus.coefficients.grad[:, 0].tolist() == pytest.approx(
        [1, math.cos(0.5), math.sin(0.5)]
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Torus([1, 2, 3, 4], 9, modes=1), "1 to 3 positive"),
        (lambda: Torus([-1.0], 2, modes=1), "1 to 3 positive"),
        (lambda: Torus([1, 2], 4, modes=(1, 2, 3)), "one for each"),
        (lambda: Torus([1, 2, 3], 6, modes=10**4), "Lower it"),
        (lambda: Torus([1, 2], 4, modes=1)(torch.zeros(5, 3)), r"shape \(5, 3\)"),
        (lambda: Torus.from_function(lambda theta: theta, [1.0]), "periodic"),
    ],
)
def test_bad_arguments_name_the_remedy(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("embedding", "dim", "embedded"),
    [
        (doughnut, 2, True),
        (lambda theta: torch.cat([theta.cos(), 1e-3 * theta.sin()], 1), 1, True),
        (lambda theta: torch.cat([theta.sin(), (2 * theta).sin(), theta.cos()], 1), 1, True),
        (lambda theta: torch.cat([theta.sin(), (2 * theta).sin()], 1), 1, False),
        (lambda theta: torch.cat([theta.cos(), 2 * theta.cos()], 1), 1, False),
        (lambda theta: torch.cat([theta.cos(), theta[:, :1].sin()], 1), 2, False),
        (lambda theta: theta.cos(), 1, False),
    ],
    ids=["doughnut", "thin", "lifted eight", "eight", "segment", "flattened", "one channel"],
)
def test_only_a_torus_that_meets_itself_is_obstructed(embedding, dim, embedded):
    assert (obstruction(Torus.from_function(embedding, [1.0, 1.7][:dim])) is None) == embedded
