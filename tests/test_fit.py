"""What `fit_torus` finds, against systems and signals whose answers are known."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torchdyn_torus import NoTorusError, fit_torus

from systems import NO_TORUS, SYSTEMS, future, record

ROTORS, WARPED = SYSTEMS["two rotors"], SYSTEMS["warped rotors"]
T = 0.1 * torch.arange(2000, dtype=torch.float64)


def noisy(x, size=0.05):
    return x + size * torch.randn_like(x)


def assert_finds(fit, frequencies, precision):
    """The truth is within four reported errors, and those are as small as they should be."""
    assert fit.torus.dim == len(frequencies)
    misses = (fit.torus.frequencies - torch.tensor(frequencies, dtype=torch.float64)).abs()
    assert (misses < 4 * fit.frequency_errors).all()
    assert fit.frequency_errors.max() < precision


@pytest.mark.parametrize("name", ["van der Pol", "two rotors", "warped rotors", "three rotors"])
@pytest.mark.parametrize(("count", "samples", "precision"), [(64, 21, 2e-3), (3, 300, 2e-4)])
def test_frequencies_of_systems(name, count, samples, precision):
    fit = fit_torus(*record(SYSTEMS[name], count, samples))
    assert_finds(fit, SYSTEMS[name].frequencies, precision)
    assert fit.kind == ("short" if count == 64 else "long")


def test_a_relaxation_cycle_from_quarters_of_its_period():
    fit = fit_torus(*record(SYSTEMS["relaxation"], noise=0.002))
    assert float(fit.torus.periods) == pytest.approx(8.8591, rel=1e-3)


def test_noisy_quarters_of_a_relaxation_cycle_give_an_unbiased_period_and_an_honest_error():
    fits = [fit_torus(*record(SYSTEMS["relaxation"], noise=0.08, seed=seed)) for seed in range(8)]
    misses = torch.cat([(fit.torus.periods - 8.8591) / fit.period_errors for fit in fits])
    assert misses.mean().abs() < 3 / len(fits) ** 0.5
    assert misses.square().mean() < 3


def test_a_jump_that_few_recordings_pass_through_is_not_set_aside():
    fit = fit_torus(*record(SYSTEMS["relaxation"], 24, seed=28))
    assert fit.outlying_share == 0
    assert_finds(fit, [math.tau / 8.8591], 5e-3)


@pytest.mark.parametrize("seed", range(4))
def test_modes_too_faint_to_stand_out_alone_still_shape_the_torus(seed):
    fit = fit_torus(*record(WARPED, noise=0.05, seed=seed))
    assert fit.torus.distance(future(WARPED, 100)).square().mean().sqrt() < 0.05 / 8


def test_clean_recordings_give_the_torus_itself():
    fit = fit_torus(*record(ROTORS, noise=0))
    assert fit.torus.frequencies.tolist() == pytest.approx(ROTORS.frequencies, abs=1e-6)
    radii = fit.torus(7 * torch.rand(100, 2)).unflatten(1, (2, 2)).norm(dim=-1)
    assert_close(radii, torch.ones(100, 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("signal", "frequencies"),
    [
        (0.3 * (1.1 * T).cos() + (3.3 * T + 1).cos(), [1.1]),
        ((2.2 * T).cos() + (3.3 * T + 1).cos(), [1.1]),
        ((40 * ((1.1 * T).cos() - 1)).exp() * 5, [1.1]),
        ((400 * ((0.3 * T).cos() - 1)).exp() * 5, [0.3]),
        ((1.1 * T).cos() + 0.7 * (1.17 * T).cos(), [1.1, 1.17]),
        ((1.1 * T).cos() + 0.5 * (2.25 * T).cos(), [1.1, 2.25]),
        ((1.1 * T).cos() + 0.7 * (1.7603 * T).cos(), [1.1, 1.7603]),
        (T.cos() + (1.77 * T).cos() + 0.4 * (2.77 * T).cos(), [1, 1.77]),
        ((30 * T).cos(), [30]),
    ],
    ids=[
        "third",
        "no fundamental",
        "pulse",
        "spike",
        "beat",
        "near 1:2",
        "near 5:8",
        "sum",
        "near Nyquist",
    ],
)
def test_base_frequencies_of_one_channel(signal, frequencies):
    assert_finds(fit_torus(T, noisy(signal)), frequencies, 2e-4)


def test_a_ratio_that_chance_would_give_is_no_lock():
    a, b = 1.05 * T[:600], 1.7505 * T[:600]
    x = a.cos() + 0.7 * b.cos() + 0.3 * (2 * a).cos() + 0.2 * (a + b).cos()
    assert_finds(fit_torus(T[:600], noisy(x, 0.3)), [1.05, 1.7505], 3e-3)


def test_a_comb_of_harmonics_is_a_cycle_even_without_its_first_teeth():
    x = sum((1.1 * k * T + k * k).cos() for k in (3, 4, 5))
    assert_finds(fit_torus(T, noisy(x, 0.3)), [1.1], 2e-4)


def test_nightly_samples_do_not_give_an_alias():
    nights = (torch.rand(3000) < 0.15).nonzero()[:, 0].double()
    t = nights + 0.08 * torch.randn_like(nights)
    assert_finds(fit_torus(t, noisy((11.3 * t).cos() + 0.4 * (22.6 * t).sin())), [11.3], 1e-5)


def test_the_error_of_one_tone_is_the_cramer_rao_bound():
    fit = fit_torus(T, noisy(2 * (1.3 * T).cos(), 0.1))
    bound = math.sqrt(24 / len(T)) * 0.1 / (2 * 200)
    assert float(fit.frequency_errors) == pytest.approx(bound, rel=0.1)


@pytest.mark.parametrize("kind", ["long", "coloured", "short"])
def test_two_standard_errors_cover_the_truth_95_times_in_100(kind):
    covered = 0
    for seed in range(100):
        torch.manual_seed(seed)
        omega = 1 + float(torch.rand(()))
        t = T[:16] if kind == "short" else (60 * torch.rand(400).double()).sort().values
        theta = omega * t + math.tau * torch.rand(24 if kind == "short" else 1, 1)
        x = torch.stack([theta.cos(), theta.sin() + 0.3 * (2 * theta).cos()], -1)
        noise = torch.randn(len(x), len(t) + 3, 2).double()
        noise = noise.unfold(1, 4, 1).sum(-1) / 2 if kind == "coloured" else noise[:, 3:]
        fit = fit_torus(t, x + 0.04 * noise)
        covered += abs(float(fit.torus.frequencies) - omega) < 2 * float(fit.frequency_errors)
    # Binomial scatter about 95 is 2.2. Coloured noise has its level estimated from few blocks.
    assert (85 if kind == "coloured" else 90) <= covered <= 99


@pytest.mark.parametrize("wild", [3.0, 1e6])
def test_outlying_samples_do_not_move_it(wild):
    t, x = record(WARPED)
    x[torch.rand(x.shape[:2]) < 0.05] += wild
    fit = fit_torus(t, x)
    assert_finds(fit, WARPED.frequencies, 1e-3)
    assert fit.outlying_share == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("spoil", [lambda x: x.flip(1), lambda x: x / 2, lambda x: x.flip(2) + 3])
@pytest.mark.parametrize("system", [WARPED, SYSTEMS["van der Pol"]], ids=["torus", "cycle"])
def test_recordings_from_elsewhere_are_set_aside(system, spoil):
    t, x = record(system)
    x[10:16] = spoil(x[10:16])
    fit = fit_torus(t, x)
    assert_finds(fit, system.frequencies, 1e-3)
    assert fit.outlying_recordings == (10, 11, 12, 13, 14, 15)


def test_missing_values_and_ragged_recordings():
    t, x = record(WARPED)
    x[torch.rand(x.shape) < 0.1] = math.nan
    picks = [torch.rand(21) < 0.7 for _ in x]
    times, states = [t[pick] for pick in picks], [row[p] for row, p in zip(x, picks, strict=True)]
    fit = fit_torus(times, states)
    assert_finds(fit, WARPED.frequencies, 1.5e-3)
    assert (torch.cat(fit.predict(times)) - torch.cat(states)).square().nanmean() < 0.02**2


def test_dead_and_constant_channels_stay_flat():
    t, x = record(ROTORS)
    fit = fit_torus(t, torch.cat([x, torch.randn(64, 21, 1), torch.full((64, 21, 1), 0.1)], -1))
    assert_finds(fit, ROTORS.frequencies, 1e-3)
    assert fit.torus.spread[4:].tolist() == [0, 0]
    assert fit.residual == pytest.approx(0.02, rel=0.15)


def test_many_channels():
    t, x = record(ROTORS, noise=0)
    x = x @ torch.randn(4, 100)
    seen = noisy(x).where(torch.rand(x.shape) > 0.05, math.nan)
    fit = fit_torus(t, seen)
    assert fit.torus.frequencies.tolist() == pytest.approx(ROTORS.frequencies, abs=1e-3)
    assert (fit.predict(t) - x).square().mean().sqrt() < 0.01


def test_more_recordings_than_the_search_takes():
    t, x = record(ROTORS, 601, 12)
    fit = fit_torus(t, x)
    assert_finds(fit, ROTORS.frequencies, 1e-3)
    assert (fit.predict(t) - x).square().mean((1, 2)).sqrt().max() < 0.03


def test_errors_of_samples_weigh_them():
    sigma = torch.where(torch.rand(2000) < 0.8, 0.5, 0.01).double()
    x = (1.3 * T).cos() + sigma * torch.randn(2000)
    weighed = fit_torus(T, x, sigma=sigma)
    assert_finds(weighed, [1.3], float(fit_torus(T, x).frequency_errors) / 10)


@pytest.mark.parametrize("shared_clock", [True, False])
def test_overlapping_windows_count_each_sample_once(shared_clock):
    x = noisy(torch.stack([T.cos(), (1.7 * T).sin()], 1))[:600]
    order = torch.randperm(194)
    times, windows = T[:600].unfold(0, 21, 3)[order], x.unfold(0, 21, 3).mT[order]
    t = times if shared_clock else T[:21]
    fit, whole = fit_torus(t, windows, shared_clock=shared_clock), fit_torus(T[:600], x)
    assert_close(fit.torus.frequencies, whole.torus.frequencies, atol=1e-6, rtol=0)
    assert_close(fit.frequency_errors, whole.frequency_errors, atol=0, rtol=0.01)
    assert_close(
        fit.predict(t), whole.predict(T[:600]).unfold(0, 21, 3).mT[order], atol=1e-4, rtol=0
    )


def test_overlapping_windows_of_noise_hold_no_torus():
    with pytest.raises(NoTorusError):
        fit_torus(T[:40], torch.randn(200, 2).unfold(0, 40, 1).mT)


def test_a_shared_clock_pins_the_frequencies():
    t, x = record(ROTORS, 1, 1260)
    t, x = t.double().unfold(0, 21, 21), x[0].unfold(0, 21, 21).mT
    apart = fit_torus(t, x).frequency_errors.min()
    assert_finds(fit_torus(t, x, shared_clock=True), ROTORS.frequencies, apart / 30)


def test_given_frequencies_are_held():
    t, x = record(WARPED)
    fit = fit_torus(t, x, frequencies=[2.1173, 1.3])
    assert fit.torus.frequencies.tolist() == [1.3, 2.1173]
    assert fit.frequency_errors.tolist() == [0, 0]
    assert (fit.predict(t) - x).square().mean().sqrt() < 0.02


@pytest.mark.parametrize("count", [1, 32])
def test_a_dimension_too_high_is_not_filled_with_noise(count):
    t = 300 / count * torch.rand(count, 640 // count).double()
    with pytest.raises(NoTorusError, match="only 1 of the 2"):
        fit_torus(t, noisy((t + 7 * torch.rand(count, 1)).cos())[..., None], dim=2)


def test_phases_are_those_of_each_first_time():
    t, x = record(ROTORS)
    fit = fit_torus(t + 50 * torch.rand(64, 1).double(), x)
    assert (fit.torus(fit.phases) - x[:, 0]).square().mean().sqrt() < 0.02


@given(
    unit=st.floats(1e-9, 1e6),
    origin=st.floats(-1e5, 1e5),
    scales=st.lists(st.floats(1e-6, 1e8), min_size=4, max_size=4),
    order=st.permutations(range(24)),
)
def test_units_origins_and_order_do_not_matter(unit, origin, scales, order):
    t, x = (part.double() for part in record(ROTORS, 24))
    scales = torch.tensor(scales, dtype=torch.float64)
    base, moved = fit_torus(t, x), fit_torus(unit * (t + origin), scales * (x[order] + 100))
    assert_close(moved.torus.frequencies * unit, base.torus.frequencies, atol=5e-5, rtol=0)
    guess = moved.predict(unit * (t + origin)) / scales - 100
    assert_close(guess, base.predict(t)[order], atol=1e-3, rtol=0)


@given(
    unit=st.floats(1e-9, 1e6),
    origin=st.floats(-1e5, 1e5),
    rows=st.permutations(range(150)),
    columns=st.permutations(range(3)),
)
def test_nor_does_the_order_of_samples_and_channels(unit, origin, rows, columns):
    torch.manual_seed(0)
    t = 60 * torch.rand(150).double()
    x = noisy(torch.stack([t.cos(), (1.77 * t).sin(), t.sin() * (1.77 * t).cos()], 1))
    base, moved = fit_torus(t, x), fit_torus(unit * (t[rows] + origin), x[rows][:, columns])
    expected = [side[:, columns] for side in base.predict(t + 60, band=0.95)]
    guess = moved.predict(unit * (t + 60 + origin), band=0.95)
    assert_close(list(guess), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NO_TORUS)
@pytest.mark.parametrize(("count", "samples"), [(64, 21), (6, 300)])
def test_systems_without_a_torus(name, count, samples):
    with pytest.raises(NoTorusError, match="No torus describes"):
        fit_torus(*record(NO_TORUS[name], count, samples))


@pytest.mark.parametrize(
    ("signal", "message"),
    [
        ((T + 0.001 * T * T).cos(), "drift in frequency"),
        ((-T / 300).exp() * T.cos(), "does not stay constant"),
        (T / 50 + T.cos(), "have a trend"),
        (T / 500 + T.cos(), "have a trend"),
        (torch.stack([T.cos(), T], 1), "have a trend"),
        ((T / 70).cos(), "longest period"),
    ],
    ids=["chirp", "decay", "trend", "weak trend", "a channel of time", "half a cycle"],
)
def test_signals_without_a_torus_get_the_reason(signal, message):
    with pytest.raises(NoTorusError, match=message):
        fit_torus(T, noisy(signal, 0.02))


@pytest.mark.parametrize("length", [24, 40, 500])
def test_noise_holds_no_torus(length):
    for _ in range(30):
        with pytest.raises(NoTorusError):
            fit_torus(T[:length], torch.randn(length))


def test_published_periods_of_a_cepheid(data):
    t, magnitude, error = np.loadtxt(data / "cepheid.txt", skiprows=1).T
    periods = fit_torus(t, magnitude, sigma=error).torus.periods
    assert periods.tolist() == pytest.approx([3.8928031, 2.7963769], rel=1e-5)


def test_clean_pieces_of_a_spiky_cycle_give_one_frequency_and_lose_no_sample():
    fit = fit_torus(*record(SYSTEMS["relaxation"], noise=0, seed=1))
    assert fit.torus.periods.tolist() == pytest.approx([8.8590955], rel=1e-4)
    assert fit.outlying_share == 0


def test_huge_tones_that_cancel_do_not_stand_in_for_a_transient():
    with pytest.raises(NoTorusError, match="transients"):
        fit_torus(*record(SYSTEMS["repressilator"], samples=41, kick=0.2))
