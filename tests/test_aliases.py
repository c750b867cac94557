"""Sampling that does, or does not, leave a frequency ambiguous."""

import math

import pytest
import torch
from test_fit import assert_finds, noisy

from torchdyn_torus import fit_torus

pytestmark = pytest.mark.filterwarnings("error:The sampling leaves")


def bursts(gap):
    return torch.cat([20 * torch.rand(150).double() + start for start in (0, gap)])


def nights(jitter):
    days = (torch.rand(1000) < 0.2).nonzero()[:, 0].double()
    return days + jitter * torch.randn_like(days)


@pytest.mark.parametrize("gap", [100, 400])
def test_cycles_are_counted_across_a_gap_where_the_data_allows(gap):
    t = bursts(gap)
    assert_finds(fit_torus(t, noisy((2.3 * t).cos())), [2.3], 1e-4)


def test_a_gap_too_long_to_count_across_is_reported():
    t = bursts(5000)
    with pytest.warns(UserWarning, match="ambiguous") as caught:
        fit = fit_torus(t, noisy((2.3 * t).cos()))
    assert caught[0].filename == __file__
    assert min(abs(omega - 2.3) for omega in [*fit.aliases, float(fit.torus.frequencies)]) < 1e-5
    assert abs(fit.aliases[0] - fit.torus.frequencies) == pytest.approx(math.tau / 5000, rel=0.01)


def test_a_little_jitter_tells_a_fast_tone_from_its_slow_alias():
    t = nights(0.015)
    assert_finds(fit_torus(t, noisy((7.4 * t).cos())), [7.4], 1e-4)


def test_too_little_jitter_is_reported():
    t = nights(0.003)
    with pytest.warns(UserWarning, match="ambiguous"):
        fit = fit_torus(t, noisy((7.4 * t).cos(), 0.2))
    assert min(abs(omega - 7.4) for omega in [*fit.aliases, float(fit.torus.frequencies)]) < 1e-3


def test_times_on_a_grid_give_the_lowest_alias_and_say_so():
    t = nights(0)
    fit = fit_torus(t, noisy((7.4 * t).cos()))
    assert_finds(fit, [7.4 - math.tau], 1e-4)
    assert fit.nyquist == pytest.approx(math.pi)
    assert "under 3.142" in repr(fit)
