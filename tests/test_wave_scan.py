"""`WaveScan` against its sum written out, and as a stream."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchdyn_torus import WaveScan
from torchdyn_torus.waves import scan


def make(length=11):
    layer = WaveScan(2, 3, max_frequency=4.0, dtype=torch.float64)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer, torch.randn(4, length, 2).double(), torch.rand(4, length).double().cumsum(1)


def written_out(layer, x, t):
    """zᵢ = Σ exp(λ (tᵢ − tⱼ)) uⱼ over j ≤ i."""
    affine = nn.functional.pad(x, (0, 1), value=1)
    gaps = (4 * t.diff(prepend=t[..., :1])).log1p()[..., None]
    u = affine @ layer.weight[0] + gaps * (affine @ layer.weight[1])
    rates = torch.complex(-layer.decays, layer.frequencies)
    kernel = (rates[:, None, None] * (t[..., None] - t[..., None, :])[..., None, :, :]).exp().tril()
    z = torch.einsum("...cij,...jc->...ic", kernel, torch.complex(u[..., ::2], u[..., 1::2]))
    return torch.view_as_real(z).flatten(-2)


def stream(layer, x, dt, mask=None, state=None):
    outputs = []
    for i in range(x.shape[1]):
        output, state = layer.step(x[:, i], dt[:, i], state, None if mask is None else mask[:, i])
        outputs.append(output)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 13, 30])
def test_values_and_gradients_are_those_of_the_sum(length):
    layer, x, t = make(length)
    t[:, length // 2] = t[:, length // 2 - 1]
    leaves = [x.requires_grad_(), t.requires_grad_(), *layer.parameters()]
    values, expected = layer(x, t), written_out(layer, x, t)
    assert_close(values, expected)
    upstream = torch.randn_like(values)
    assert_close(*(torch.autograd.grad(v, leaves, upstream) for v in (values, expected)))


@pytest.mark.parametrize("rows", [0, slice(1), slice(None)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_batch_in_blocks_gives_the_same_values(monkeypatch, rows, masked):
    layer, x, t = make()
    mask = x[..., 0] < 0.5 if masked else None
    expected = layer(x, t[rows], mask)
    monkeypatch.setattr(scan, "BLOCK", 3 * 11 * layer.channels)
    assert_close(layer(x, t[rows], mask), expected)


def test_the_future_reaches_nothing():
    layer, x, t = make()
    expected = layer(x, t)
    x[:, 6], t[:, 8] = math.nan, math.nan
    values = layer(x, t)
    assert torch.equal(values[:, :6], expected[:, :6])
    assert values[:, 6:].isnan().all()


@pytest.mark.parametrize("masked", [False, True])
def test_streaming_gives_the_same_values(masked):
    layer, x, t = make()
    mask = torch.rand(4, 11) < 0.6 if masked else None
    if masked:
        mask[0, :3] = False
        x[~mask] = math.nan
    dt = t.diff(prepend=torch.zeros(4, 1))
    assert_close(stream(layer, x, dt, mask), layer(x, t, mask))


def test_a_stream_carries_on_from_a_sequence():
    layer, x, t = make()
    state = scan.ScanState(layer(x[:, :5], t[:, :5])[:, -1])
    assert_close(stream(layer, x[:, 5:], t.diff()[:, 4:], state=state), layer(x, t)[:, 5:])


@pytest.mark.parametrize("padding", [0, 1e6, math.nan, math.inf])
def test_masked_positions_are_as_if_absent(padding):
    layer, x, t = make()
    mask = torch.tensor([0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 0]).bool()
    expected = layer(x[:, mask], t[:, mask])
    x[:, ~mask], t[:, ~mask] = math.nan, padding
    values = layer(x, t, mask.expand(4, -1))
    assert_close(values[:, mask], expected)
    assert values.isfinite().all()
    assert not values[:, :2].any()
    weights = list(layer.parameters())
    assert_close(*(torch.autograd.grad(v.sum(), weights) for v in (values[:, mask], expected)))


def test_a_masked_position_advances_the_waves():
    layer, x, t = make(3)
    mask = torch.tensor([True, False, False]).expand(4, -1)
    z = torch.view_as_complex(layer(x, t, mask).unflatten(-1, (-1, 2)))
    rates = torch.complex(-layer.decays, layer.frequencies)
    assert_close(z, z[:, :1] * (rates * (t - t[:, :1])[..., None]).exp())


@pytest.mark.parametrize("decay", [1e-4, 1e-1, 1e3])
def test_a_hundred_thousand_steps_follow_the_geometric_series(decay):
    layer, steps = WaveScan(1, 2, max_frequency=2.0), torch.arange(100_000)
    with torch.no_grad():
        layer.log_decay.fill_(math.log(decay))
        layer.weight.zero_()[0, 0, ::2] = 1
    values = layer(torch.ones(len(steps), 1), steps)
    rates = torch.complex(-layer.decays, layer.frequencies).cdouble()
    expected = (1 - (rates * (steps[:, None] + 1)).exp()) / (1 - rates.exp())
    expected = torch.view_as_real(expected).flatten(1)
    assert_close(values.double(), expected, atol=2e-3, rtol=0)
    values.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_descending_times_are_refused_or_give_nan_when_traced():
    layer, x, t = make()
    with pytest.raises(ValueError, match="Sort each sequence"):
        layer(x, t.flip(1))
    with pytest.raises(ValueError, match=r"backwards, by 0\.5"):
        layer.step(x[:, 1], -0.5, layer.step(x[:, 0], 0)[1])
    assert torch.vmap(layer)(x, t.flip(1))[:, 1:].isnan().all()


def test_a_state_of_another_batch_is_refused():
    layer, x, _ = make()
    with pytest.raises(ValueError, match="second result of the previous step"):
        layer.step(x[:2, 1], 1, layer.step(x[:, 0], 0)[1])


def test_a_compiled_step():
    layer, x, t = make(3)
    mask, expected = t > 0.5, layer(x, t, t > 0.5)
    layer.step = torch.compile(layer.step, fullgraph=True, backend="eager")
    assert_close(stream(layer, x, t.diff(prepend=t[:, :1]), mask), expected)
