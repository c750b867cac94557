"""The correction in hand-written loops, against autograd on its definition."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchdyn_torus import WFB, apply_laplacian

from training import neural_ode
from wave_formula import SELECTED, correction


@pytest.fixture(params=[False, True], ids=["per channel", "dense"])
def layer(request):
    layer = WFB(3, 5, dense=request.param, laplacian_weight=0.3).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


@pytest.fixture(params=[None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def model(layer, request):
    """The layer as it is, or compiled."""
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend=request.param) if request.param else layer


X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0)).double()
DT = torch.linspace(0, 2, 12).double()


def added(layer, **options):
    """What `apply_laplacian` adds to each gradient."""
    before = {n: p.grad.clone() for n, p in layer.named_parameters() if p.grad is not None}
    apply_laplacian(layer, **options)
    changes = {name: layer.get_parameter(name).grad - grad for name, grad in before.items()}
    return {name: change for name, change in changes.items() if change.any()}


def test_only_the_selected_parameters_get_the_penalty_and_only_once(layer):
    layer(X, DT).sum().backward()
    assert_close(added(layer), correction(layer, X, DT))
    assert not added(layer)


def test_the_replace_rule_and_a_factor(layer):
    layer.laplacian_rule = "replace"
    layer(X, DT).sum().backward()
    by_phase_x = layer.phase_x.grad.clone()
    apply_laplacian(layer, factor=2)
    assert_close({n: getattr(layer, n).grad / 2 for n in SELECTED}, correction(layer, X, DT))
    assert torch.equal(layer.phase_x.grad, by_phase_x)


def test_unequal_masked_batches_count_each_position_once(layer):
    mask = torch.arange(12) % 3 > 0
    for rows in (slice(0, 2), slice(2, 12)):
        layer(X.where(mask[:, None], math.nan)[rows], DT[rows], mask[rows]).sum().backward()
    assert_close(added(layer), correction(layer, X[mask], DT[mask]))


def test_passes_that_are_not_backpropagated_count_for_nothing(layer, model):
    model(5 * X, DT)
    torch.autograd.grad(model(3 * X, DT).sum(), list(layer.parameters()))
    model(X, DT).sum().backward()
    assert_close(added(layer), correction(layer, X, DT))


@pytest.mark.parametrize("values_too", [False, True])
def test_a_loss_on_derivatives_counts_each_position_once(layer, values_too):
    x = X[:4].clone().requires_grad_()
    values = layer(x, DT[:4])
    (slopes,) = torch.autograd.grad(values.sum(), x, create_graph=True)
    loss = slopes.square().sum() + layer(X[4:], DT[4:]).sum()
    (loss + values.sum() if values_too else loss).backward()
    assert_close(added(layer), correction(layer, X, DT))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(layer, model, reentrant):
    saved = checkpoint(model, X[:4].clone().requires_grad_(), DT[:4], use_reentrant=reentrant)
    (saved.sum() + layer(X[4:], DT[4:]).sum()).backward()
    assert_close(added(layer), correction(layer, X, DT))


def test_frozen_parameters_stay_without_gradients(layer):
    expected = correction(layer, X, DT)
    layer.frequency.requires_grad_(False)
    layer(X, DT).sum().backward()
    del expected["frequency"]
    assert_close(added(layer), expected)
    assert layer.frequency.grad is None


def test_steps_in_a_row(layer, model):
    mask = DT > 0.5
    expected = torch.autograd.grad(layer(X, DT, mask).sum(), layer.wavenumber)[0]
    for _ in range(2):
        layer.zero_grad()
        model(X, DT, mask).sum().backward()
        assert_close(layer.wavenumber.grad, expected)
        assert_close(added(layer), correction(layer, X[mask], DT[mask]))


@pytest.mark.parametrize("sensitivity", ["autograd", "adjoint"])
def test_inside_a_vector_field(layer, model, sensitivity):
    calls = []

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = model

        def forward(self, t, x, args=None):
            values = self.layer(x, t)[:, :3]
            if values.requires_grad:
                values.register_hook(lambda _: calls.append((x.detach(), t.detach().expand(12))))
            return values

    node = neural_ode(Field(), sensitivity=sensitivity)
    node(X, torch.linspace(0, 1, 4).double())[1][-1].square().sum().backward()
    assert len(calls) >= 12
    assert_close(added(layer), correction(layer, *map(torch.cat, zip(*calls, strict=True))))


@pytest.mark.parametrize(("applied", "count"), [(False, 1), (True, 0)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_correction_that_nobody_applies_warns_once(layer, applied, count, fused):
    optimizer = torch.optim.Adam(layer.parameters(), fused=fused)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(10):
            for rows in (slice(0, 4), slice(4, 8), slice(8, 12)):
                layer(X[rows], DT[rows]).sum().backward()
            if applied:
                apply_laplacian(layer)
            optimizer.step()
    assert ["apply_laplacian" in str(item.message) for item in caught] == [True] * count
    assert layer.tally.take().shape == (4, 5)
