"""`fit_torus` on many short recordings of channels that do not embed the torus."""

import pytest
import torch
from test_fit import assert_finds

from torchdyn_torus import NoTorusError, fit_torus

from systems import NO_TORUS, SYSTEMS, record


def glimpses(system, channels, count=96):
    """Random mixtures of the state over 8 time units, at 32 times of each recording's own."""
    t, x = record(system, count, 81, noise=0)
    picks = torch.rand(count, 81).argsort(1)[:, :32].sort(1).values
    clean = (x @ torch.randn(x.shape[-1], channels)).take_along_dim(picks[..., None], 1)
    noise = 0.02 * clean.std((0, 1))
    return t[picks], clean + noise * torch.randn_like(clean), noise


@pytest.mark.parametrize(
    ("name", "channels", "dim"),
    [
        ("van der Pol", 1, None),
        ("two rotors", 2, None),
        ("warped rotors", 1, None),
        ("warped rotors", 2, 2),
        ("three rotors", 2, None),
    ],
)
def test_frequencies_and_noise(name, channels, dim):
    t, x, noise = glimpses(SYSTEMS[name], channels)
    fit = fit_torus(t, x, dim=dim)
    assert_finds(fit, SYSTEMS[name].frequencies, 2e-3)
    assert fit.kind == "short"
    assert fit.noise.tolist() == pytest.approx(noise.tolist(), rel=0.08)


def test_a_second_frequency_beside_a_harmonic_of_the_first():
    t = 8 * torch.rand(96, 32).double()
    a, b = (omega * t + 7 * torch.rand(96, 1) for omega in (1.14, 3.5))
    x = a.cos() + 0.3 * (2 * a).sin() + (0.8 + 0.3 * a.sin()) * b.cos()
    assert_finds(fit_torus(t, (x + 0.02 * torch.randn_like(x))[..., None]), [1.14, 3.5], 2e-3)


@pytest.mark.parametrize("name", NO_TORUS)
@pytest.mark.parametrize("dim", [None, 2])
def test_systems_without_a_torus(name, dim):
    with pytest.raises(NoTorusError, match="No torus describes"):
        fit_torus(*glimpses(NO_TORUS[name], 1, 64)[:2], dim=dim)


@pytest.mark.parametrize("samples", [80, 600])
def test_one_frequency_at_many_amplitudes_is_no_cycle(samples):
    t = 0.1 * torch.arange(samples)
    x = (0.5 + torch.rand(32, 1)) * (2 * t + 7 * torch.rand(32, 1)).cos()
    with pytest.raises(NoTorusError, match="differ in amplitude"):
        fit_torus(t, (x + 0.02 * torch.randn_like(x))[..., None])


@pytest.mark.parametrize("channels", [1, 2])
def test_noise_holds_no_torus(channels):
    for _ in range(5):
        with pytest.raises(NoTorusError):
            fit_torus(8 * torch.rand(32, 12), torch.randn(32, 12, channels))
