"""The uncertainty band of `predict`."""

import math

import pytest
import torch
from torch.testing import assert_close

from torchdyn_torus import fit_torus

T = torch.linspace(-50, 50, 1000, dtype=torch.float64)


def share_inside(band, truth):
    return float(((band.lower < truth) & (truth < band.upper)).double().mean())


@pytest.mark.parametrize(
    ("count", "samples", "span", "channels", "trials"),
    [(1, 200, 60, 1, 60), (24, 16, 1.5, 2, 30), (24, 24, 7, 1, 30)],
    ids=["long", "short", "short, in part"],
)
def test_the_95_percent_band_covers_held_out_truth(count, samples, span, channels, trials):
    def signal(t):
        theta = omega * t + phases
        return torch.stack([(0.5 * theta.cos()).exp(), theta.sin()], -1)[..., :channels]

    shares = []
    for _ in range(trials):
        omega, phases = 1 + torch.rand(()).double(), math.tau * torch.rand(count, 1)
        t = span * torch.rand(count, samples).double()
        fit = fit_torus(t, signal(t) + 0.02 * torch.randn(count, samples, channels))
        between, beyond = (reach * span * torch.rand(count, 40).double() for reach in (1, 6))
        shares.append(
            [share_inside(fit.predict(u, band=0.95), signal(u)) for u in (between, beyond)]
        )
    # Far ahead a trial is covered or missed as a whole, which scatters the mean by about 0.03.
    assert torch.tensor(shares).mean(0).tolist() == pytest.approx([0.95, 0.95], abs=0.04)


@pytest.fixture(scope="module")
def tone():
    noise = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    return 3 * (2 * T).cos() + 0.1 * noise


def test_the_band_of_one_tone_is_the_closed_form(tone):
    fit, t = fit_torus(T, tone), torch.linspace(500, 510, 200).double()
    mean, lower, upper = fit.predict(t, band=math.erf(0.5**0.5))
    variance = fit.noise**2 / 1000 * (3 + 24 * (t / 100 * (2 * t).sin()) ** 2)
    assert_close(mean, fit.predict(t))
    assert_close((upper - lower) / 2, variance.sqrt(), atol=0.004, rtol=0.02)


def test_the_band_does_not_grow_with_given_frequencies(tone):
    fit = fit_torus(T, tone, frequencies=[2])
    near, far = (fit.predict(T + shift, band=0.95) for shift in (0, 1e4 * math.pi))
    assert_close(far.upper - far.lower, near.upper - near.lower)


def test_with_noise_the_band_holds_new_measurements(tone):
    band = fit_torus(T, tone).predict(T + 100, band=0.9, noise=True)
    measured = 3 * (2 * T + 200).cos() + 0.1 * torch.randn(1000)
    assert share_inside(band, measured) == pytest.approx(0.9, abs=0.03)


def test_a_band_is_a_probability(tone):
    with pytest.raises(ValueError, match=r"band=0\.95"):
        fit_torus(T, tone).predict(T, band=95)
