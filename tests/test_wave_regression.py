"""`WaveRegression` against Gaussian-process regression and known tones."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchdyn_torus import WaveRegression
from torchdyn_torus.waves.regression import JITTER

# Fewer and more samples than the twelve coefficients.
lengths = pytest.mark.parametrize("length", [9, 30])


def make(length, **options):
    layer = WaveRegression(6, max_frequency=4.0, dtype=torch.float64, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    t, query = 5 * torch.rand(4, length).double(), 7 * torch.rand(4, 5).double()
    return layer, torch.randn(4, length, 3).double(), t, query


@lengths
def test_one_round_is_kriging_with_an_unknown_mean(length):
    layer, x, t, query = make(length, rounds=0)

    def kernel(a, b):
        lags = (a[..., None] - b[:, None])[..., None]
        return (lags * layer.frequencies).cos() @ layer.log_prior.softmax(0)

    noise = (layer.log_noise.exp() + JITTER * length) * torch.eye(length)
    system = nn.functional.pad(kernel(t, t) + noise, (0, 1, 0, 1), value=1)
    system[:, -1, -1] = 0
    weights = torch.linalg.solve(system, nn.functional.pad(x, (0, 0, 0, 1)))
    assert_close(layer(x, t, query), nn.functional.pad(kernel(query, t), (0, 1), value=1) @ weights)


@lengths
def test_the_evidence_of_one_round_is_a_gaussian_density(length):
    layer, x, t, query = make(length, rounds=0)
    centring, y = torch.eye(length).double() - 1 / length, x[0] / x[0].std(0, correction=0)
    lags = (t[0, :, None] - t[0])[..., None]
    kernel = centring @ ((lags * layer.frequencies).cos() @ layer.log_prior.softmax(0)) @ centring
    kernel += (layer.log_noise.exp() + JITTER * length) * torch.eye(length)
    scales = (centring @ y * torch.linalg.solve(kernel, centring @ y)).mean(0)
    expected = -(length * (1 + scales.log()) + kernel.logdet()).sum() / 2
    x, t = nn.functional.pad(x, (0, 0, 0, 2)), nn.functional.pad(t, (0, 2))
    assert_close(layer.predict(x, t, query, t != 0).log_evidence[0], expected)


@pytest.mark.parametrize("length", [20, 100_000])
def test_the_spectrum_holds_the_amplitudes_and_phases_of_two_clean_tones(length):
    layer, t = WaveRegression(12, max_frequency=6.0), 20 * torch.rand(length)
    nn.init.constant_(layer.log_noise, -8)
    x = 7 + 2 * (1.25 * (t - 3) + 0.4).cos() + (4.75 * (t - 3) - 2).cos()
    spectrum = layer.spectrum(x[:, None], t, origin=3)
    expected = torch.tensor([[0.0, 0, 2, 0, 0, 0, 0, 0, 0, 1, 0, 0]])
    assert_close(spectrum.amplitudes, expected, atol=0.002, rtol=0)
    assert spectrum.phases[0, [2, 9]].tolist() == pytest.approx([0.4, -2], abs=0.002)
    assert spectrum.offsets.item() == pytest.approx(7, abs=0.002)


def test_the_origin_is_the_first_observation_and_turns_the_phases_alone():
    layer, x, t, query = make(9)
    mask = torch.arange(9).expand(4, -1) > 1
    first, later = layer.spectrum(x, t, mask), layer.spectrum(x, t, mask, origin=t[:, 2] + 2)
    assert torch.equal(first.origin, t[:, 2])
    assert_close(later.phases.cos(), (first.phases + 2 * layer.frequencies).cos())
    assert_close(later.at(query), layer(x, t, query, mask))


@lengths
def test_the_order_of_samples_and_each_features_unit_and_origin_do_not_matter(length):
    layer, x, t, query = make(length)
    scale, order = torch.tensor([1e-6, -1, 1e6]), torch.randperm(length)
    values = layer((x[:, order] + 50) * scale, t[:, order], query)
    assert_close(values / scale - 50, layer(x, t, query))


def test_each_feature_is_fitted_to_its_own_observations():
    """With the mask there are more samples than coefficients, and without it fewer."""
    layer, x, t, query = make(16)
    mask = torch.rand(4, 16, 3) < 0.5
    x[~mask], t[~mask.any(-1)] = math.nan, math.nan
    values = layer(x.requires_grad_(), t, query, mask)
    for feature, seen in enumerate(mask[0].T):
        alone = layer(x[0, seen, feature, None], t[0, seen], query[0])
        assert_close(values[0, :, feature, None], alone)
    by_x, *by_weights = torch.autograd.grad(values.sum(), [x, *layer.parameters()])
    assert not by_x[~mask].any()
    assert all(gradient.isfinite().all() for gradient in by_weights)


@lengths
def test_an_unmasked_nan_spoils_only_its_feature(length):
    layer, x, t, query = make(length)
    x[1, 3, 2] = math.nan
    assert layer(x, t, query).isnan().any(1).nonzero().tolist() == [[1, 2]]


@lengths
def test_sequences_without_waves_give_their_mean(length):
    layer, x, t, query = make(length)
    mask = torch.ones(4, length).bool()
    mask[0], mask[1, 1:], x[2], t[3] = False, False, 5, 1
    values = layer(x, t, query, mask)
    expected = torch.stack([0 * x[0, 0], x[1, 0], x[2, 0], x[3].mean(0)])
    assert_close(values, expected[:, None].expand_as(values))
    values.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("length", [60, 20_000])
def test_float32_holds_with_no_noise_and_channels_that_the_span_cannot_tell_apart(length):
    layer, t = WaveRegression(32, max_frequency=6.0), torch.rand(length)
    nn.init.constant_(layer.log_noise, -50)
    x = (3 * t).sin()[:, None]
    assert_close(layer(x, t, t), x, atol=0.02, rtol=0)


def test_queries_and_origins_that_do_not_fit_are_refused():
    layer, x, t, query = make(9)
    with pytest.raises(ValueError, match=r"query has shape \(5, 4\)"):
        layer(x, t, query.T)
    with pytest.raises(ValueError, match="one time for each sequence"):
        layer.spectrum(x, t, origin=t[:, :1])
