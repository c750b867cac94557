"""`WaveComb` and `WaveMixture` on signals whose answer is known."""

import math

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from torchdyn_torus import WaveComb, WaveMixture
from torchdyn_torus.waves import candidates, periodogram

FREQUENCIES = torch.tensor([0.9, 1.7, 2.6], dtype=torch.float64)


def waveform(angles):
    return 3 + 2 * (angles + 0.4).cos() + (2 * angles - 1).cos() + 0.5 * (3 * angles + 2).cos()


def make(length=40, noise=0.05):
    """Three sequences of two features, which share each sequence's frequency."""
    t, query = 20 * torch.rand(3, length).double(), 24 * torch.rand(3, 6).double()
    angles = FREQUENCIES[:, None] * t
    x = torch.stack([waveform(angles), angles.sin()], -1) + noise * torch.randn(3, length, 2)
    return WaveComb(4, max_frequency=3.0, dtype=torch.float64), x, t, query


def test_the_spectrum_of_a_clean_waveform():
    layer, x, t, query = make(200, noise=0)
    found = layer.spectrum(x, t, origin=0)
    close = {"atol": 2e-3, "rtol": 0, "check_dtype": False}
    assert_close(found.fundamental, FREQUENCIES, atol=1e-5, rtol=0)
    assert_close(found.amplitudes[:, 0], torch.tensor([2, 1, 0.5, 0]).expand(3, -1), **close)
    assert_close(found.phases[:, 0, :3], torch.tensor([0.4, -1, 2]).expand(3, -1), **close)
    assert_close(found.phase, torch.full((3,), 0.4), **close)
    assert_close(found.offsets, torch.tensor([3, 0]).expand(3, -1), **close)
    for values in (found.at(query), layer(x, t, query)):
        assert_close(values[..., 0], waveform(FREQUENCIES[:, None] * query), **close)


def test_the_origin_turns_the_phases_and_leaves_the_waveform():
    layer, x, t, query = make()
    first, later = layer.spectrum(x, t), layer.spectrum(x, t, origin=t[:, 0] + 2)
    assert torch.equal(first.origin, t[:, 0])
    assert_close(later.phase.cos(), (first.phase + first.advance(t[:, :1] + 2)[:, 0]).cos())
    assert_close(later.waveform, first.waveform)
    assert_close(later.at(query), first.at(query))


def test_a_drift_is_measured_and_carried_on():
    t, later = torch.linspace(-10, 10, 80).double(), torch.tensor([12.0]).double()
    x, truth = (waveform(1.5 * s + 0.02 * s * s)[:, None] for s in (t, later))
    found = WaveComb(3, max_frequency=3.0).spectrum(x, t)
    assert (found.fundamental.item(), found.drift.item()) == pytest.approx((1.5, 0.04), rel=1e-3)
    assert_close(found.at(later).double(), truth, atol=0.01, rtol=0)


def test_the_frequency_is_as_precise_as_the_cramer_rao_bound():
    t, frequencies = 30 * torch.rand(300, 50), 0.5 + 2 * torch.rand(300)
    x = (frequencies[:, None] * t + 6 * torch.rand(300, 1)).cos() + 0.2 * torch.randn_like(t)
    errors = WaveComb(4, max_frequency=3.0).fundamental(x[..., None], t) - frequencies
    bound = 0.2 * math.sqrt(2 / 50) / t.std(1)
    assert (errors / bound).square().mean().sqrt().item() == pytest.approx(1, abs=0.15)


def test_a_few_nights_a_year_find_a_period_of_hours():
    t = (365 * torch.randint(8, (50,)) + torch.randint(90, (50,))).double() + 0.2 * torch.rand(50)
    x = waveform(11.3 * t) + 0.1 * torch.randn(50)
    found = WaveComb(4, max_frequency=30.0).fundamental(x[:, None], t + 5e4)
    assert found.item() == pytest.approx(11.3, abs=2e-5)


def test_a_strong_second_harmonic_is_not_taken_for_the_fundamental():
    t = 40 * torch.rand(60)
    x = (0.3 * t.cos() + (2 * t).cos() + 0.05 * torch.randn(60))[:, None]
    assert WaveComb(4, max_frequency=3.0).fundamental(x, t).item() == pytest.approx(1, abs=0.005)
    above = WaveComb(4, max_frequency=3.0, min_frequency=1.5)
    assert above.fundamental(x, t).item() == pytest.approx(2, abs=0.02)


def test_features_that_are_too_sparse_alone_find_their_period_together():
    t, feature = 300 * torch.rand(60).double(), torch.arange(60) % 15
    x = (2.2 * t[:, None] + torch.arange(15)).cos() + 0.02 * torch.randn(60, 15)
    mask = feature[:, None] == torch.arange(15)
    layer = WaveComb(1, max_frequency=3.0)
    assert layer.fundamental(x, t, mask).item() == pytest.approx(2.2, abs=1e-3)
    assert layer.fundamental(x[:, :1], t, mask[:, 0]).item() != pytest.approx(2.2, abs=1e-2)


def test_samples_with_large_errors_count_for_little():
    layer, x, t, query = make()
    sigma = torch.full((3, 40), 0.05).index_fill(1, torch.arange(3), 100)
    expected = layer(x[:, 3:], t[:, 3:], query, sigma=0.05)
    x[:, :3] += 100
    assert_close(layer(x, t, query, sigma=sigma), expected, atol=0.01, rtol=0)
    assert (layer(x, t, query) - expected).abs().max() > 1


def test_the_order_of_samples_and_each_features_unit_and_origin_do_not_matter():
    layer, x, t, query = make()
    scale, order, sigma = torch.tensor([1e-6, -1e6]), torch.randperm(40), 0.1 * torch.rand_like(x)
    values = layer((x[:, order] + 50) * scale, t[:, order], query, sigma=sigma[:, order] * scale)
    assert_close(values / scale - 50, layer(x, t, query, sigma=sigma))


def test_padding_and_the_rest_of_the_batch_reach_nothing(monkeypatch):
    layer, x, t, query = make()
    t[1] *= 300
    expected = layer(x[0, :25], t[0, :25], query[0], sigma=0.1)
    mask = torch.arange(40) < torch.tensor([25, 40, 30])[:, None]
    sigma = torch.full_like(t, 0.1)
    x[~mask], t[~mask], sigma[~mask] = math.nan, math.inf, math.nan
    monkeypatch.setattr(periodogram, "BLOCK", 10_000)
    values = layer(x.requires_grad_(), t, query, mask, sigma=sigma)
    assert_close(values[0], expected)
    by_x, *by_weights = torch.autograd.grad(values.sum(), [x, *layer.parameters()])
    assert not by_x[~mask].any()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in by_weights)


@pytest.mark.parametrize("build", [WaveComb, WaveMixture])
def test_an_unmasked_nan_spoils_only_its_sequence(build):
    _, x, t, query = make()
    x[0, 3, 1], t[2, 5] = math.nan, math.nan
    values = build(4, max_frequency=3.0)(x, t, query)
    assert values.isnan().flatten(1).double().mean(1).tolist() == [1, 0, 1]


@pytest.mark.parametrize("build", [WaveComb, WaveMixture])
def test_sequences_without_waves_give_their_mean(build):
    layer = build(4, max_frequency=3.0, dtype=torch.float64)
    x, t, mask = torch.randn(4, 9, 2).double(), torch.rand(4, 9).double(), torch.ones(4, 9).bool()
    mask[0], mask[1, 1:], x[2], t[3] = False, False, 5, 1
    values = layer(x, t, torch.tensor([0.5, 7]), mask)
    expected = torch.stack([0 * x[0, 0], x[1, 0], x[2, 0], x[3].mean(0)])
    assert_close(values, expected[:, None].expand_as(values))
    values.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("signal", [torch.sin, torch.square], ids=["a tone", "a trend"])
def test_long_sequences_with_no_noise(signal):
    t = 3 * torch.rand(5000).double()
    x = signal(t)[:, None]
    assert_close(WaveComb(4, max_frequency=3.0).double()(x, t, t), x, atol=5e-3, rtol=0)


def test_the_encoding_has_the_gradients_of_its_values():
    layer, x, t, _ = make(12)

    def encode(x, t, sigma):
        found = layer.spectrum(x, t, sigma=sigma)
        return found.fundamental, found.drift, found.phase, found.waveform

    inputs = [value.requires_grad_() for value in (x, t, 0.1 * torch.rand_like(t))]
    assert torch.autograd.gradcheck(encode, inputs, fast_mode=True)


def test_an_ensemble_under_vmap():
    layer, x, t, query = make()

    def run(log_drift):
        return torch.func.functional_call(layer, {"log_drift": log_drift}, (x, t, query))

    stacked = 5 * torch.randn(2, 4).double()
    assert_close(torch.vmap(run)(stacked), torch.stack([run(row) for row in stacked]))


def test_the_evidence_is_the_integral_over_the_phase():
    """The reference is a Gaussian process at each θ, summed over a grid."""
    u = torch.linspace(-1, 1, 30).double()
    y = 1.3 * (9 * u + 0.5 * u * u).cos() + 0.1 * torch.randn(30)
    ones = torch.ones(1, 1, 30).double()
    samples = candidates.Samples(u[None], y * ones, ones, 0 * ones, u.new_tensor([[0, 20]]))
    parts = [[0.8, 0.2]], [4], [0], [0, 0], [0.01, 1e9]
    priors = candidates.Priors(*map(u.new_tensor, parts))
    found = candidates.Candidates(
        u.new_tensor([[[9, 0.5]]]), 0.01 * ones[..., :1], torch.tensor([[0]])
    )
    for _ in range(3):
        _, log_evidence, found = candidates.step(samples, priors, found)

    offsets = 0.02 * torch.arange(-20, 21)
    rate, bend = (found.phase[0] + torch.cartesian_prod(offsets, offsets)).T
    phase = rate[:, None] * u + bend[:, None] * u * u
    lags = phase[:, :, None] - phase[:, None]
    kernel = 1 + 0.8 * lags.cos() + 0.2 * (2 * lags).cos() + 0.01 * torch.eye(30)
    fit = -(torch.linalg.solve(kernel, y) @ y + kernel.logdet()) / 2
    prior = -((1 + rate) * math.log(21)).log() - (bend**2 / 4 + math.log(math.tau * 4)) / 2
    expected = (fit + prior).logsumexp(0) + 2 * math.log(0.02)
    assert log_evidence.item() == pytest.approx(expected.item(), abs=0.1)


@pytest.mark.parametrize("length", [10, 500])
def test_the_periodogram_peaks_where_the_direct_sum_does(length):
    u, values = 2 * torch.rand(1, length).double() - 1, torch.randn(1, 2, length).double()
    rates = 100 + 700 / 1115 * torch.arange(1115).double()
    waves = (1j * rates[:, None] * u).exp()
    power = sum((waves**h @ values[0].T.cdouble()).abs().square().sum(1) for h in (1, 2))
    found = periodogram.peaks(u, values, u.new_tensor([[100, 800]]), 4, 20)[0]
    heights = power[(found[:, None] - rates).abs().argmin(1)]
    assert_close(heights, power.view(-1, 5).amax(1).topk(20).values, atol=0, rtol=0.02)


def test_even_samples_give_the_lowest_of_their_aliases():
    t, frequencies = torch.arange(200), torch.linspace(0.3, 1.3, 20).double()
    x = (frequencies[:, None] * t).sin() + 0.1 * torch.randn(20, 200)
    found = WaveComb(4, max_frequency=20.0).fundamental(x[..., None], t)
    assert_close(found, frequencies, atol=1e-3, rtol=0)


def test_training_learns_which_alias_is_meant():
    """Even samples cannot tell 4.3 from 2π − 4.3, but the values between them can."""
    layer, t = WaveComb(1, max_frequency=6.0), torch.arange(16.0)
    phases = 6 * torch.rand(4, 1, 1)
    x, truth = ((4.3 * s[:, None] + phases).cos() for s in (t, t + 0.5))
    assert_close(layer.fundamental(x, t), torch.full((4,), math.tau - 4.3), atol=1e-3, rtol=0)
    optimizer = torch.optim.Adam(layer.parameters(), 0.2)
    for _ in range(20):
        optimizer.zero_grad()
        (layer(x, t, t + 0.5) - truth).square().mean().backward()
        optimizer.step()
    assert_close(layer.fundamental(x, t), torch.full((4,), 4.3), atol=1e-3, rtol=0)


def test_the_mixture_gives_each_sequence_to_the_layer_that_suits_it():
    layer, t, query = WaveMixture(max_frequency=4.0), 15 * torch.rand(50), 15 + torch.rand(5)
    x, truth = (
        torch.stack([waveform(1.9 * s), (1.1 * s).cos() + (2.9 * s).sin()])[..., None]
        for s in (t, query)
    )
    x += 0.05 * torch.randn_like(x)
    assert layer.share(x, t).tolist() == pytest.approx([1, 0], abs=0.01)
    assert_close(layer(x, t, query), truth, atol=0.2, rtol=0)


def test_the_catalogue_periods_of_real_stars(data):
    stars = pd.read_csv(data / "rr_lyrae.csv.gz").groupby("star")
    layer, found = WaveComb(4, max_frequency=30.0), []
    for _, star in list(stars)[:40]:
        t, x, sigma = (torch.tensor(star[name].to_numpy()) for name in ("time", "mag", "magerr"))
        period = math.tau / layer.fundamental(x[:, None], t, sigma=sigma).item()
        found.append(period == pytest.approx(star.period.iloc[0], rel=1e-3))
    assert sum(found) >= 35


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *_: WaveComb(0, max_frequency=1), "at least 1"),
        (lambda *_: WaveComb(2, max_frequency=math.nan), "positive number"),
        (lambda *_: WaveComb(2, max_frequency=1, min_frequency=2), "smaller one"),
        (lambda layer, x, t, query: layer(x, 1e9 * t, query), "the limit is 1,048,576"),
        (lambda layer, x, t, query: layer(x, t, query, sigma=t.T), r"sigma has shape \(40, 3\)"),
        (lambda layer, x, t, query: layer(x, t, query.T), r"query has shape \(6, 3\)"),
    ],
)
def test_bad_arguments_name_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call(*make())
