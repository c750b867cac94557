"""The layer as an ordinary module."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchdyn_torus import WFB, plots, project
from torchdyn_torus.waves import inspection

from wave_formula import formula

forms = pytest.mark.parametrize("dense", [False, True])


def make(dense=False, **options):
    layer = WFB(3, 5, dense=dense, laplacian_weight=0.1, dtype=torch.float64, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer, torch.randn(4, 6, 3).double(), torch.rand(4, 6).double()


def test_the_papers_parameter_count_and_keys():
    layer = WFB(2, 128)
    assert sum(parameter.numel() for parameter in layer.parameters()) == 1408
    assert list(layer.state_dict()) == [name for name, _ in layer.named_parameters()]


@forms
@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4), (0, 2)])
@pytest.mark.parametrize("grad", [True, False])
def test_values_for_any_leading_shape(dense, shape, grad):
    layer, x, dt = make(dense)[0], torch.randn(*shape, 3).double(), torch.rand(shape).double()
    with torch.set_grad_enabled(grad):
        assert_close(layer(x, dt), formula(layer, x, dt))


@pytest.mark.parametrize("dt", [0.5, torch.tensor(0.5), torch.rand(4, 1), torch.rand(1, 6)])
def test_shared_intervals(dt):
    layer, x, _ = make()
    assert_close(layer(x, dt), formula(layer, x, torch.as_tensor(dt).double()))


@pytest.mark.parametrize("shape", [(6,), (4,), (6, 4), (4, 6, 1), (1,)])
def test_an_interval_that_does_not_fit_shows_both_shapes(shape):
    layer, x, _ = make()
    with pytest.raises(ValueError, match=r"dt has shape .* but x has shape \(4, 6, 3\)"):
        layer(x, torch.rand(shape))


@forms
def test_first_second_forward_and_batched_derivatives(dense):
    layer, x, dt = make(dense)
    names = [name for name, _ in layer.named_parameters()]

    def call(x, dt, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), (x, dt))

    inputs = [v.detach().requires_grad_() for v in (x[:1, :2], dt[:1, :2], *layer.parameters())]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs)


@forms
def test_masked_values_reach_nothing(dense):
    layer, x, dt = make(dense)
    mask = torch.rand(4, 6) < 0.6
    expected = formula(layer, x[mask], dt[mask])
    x[~mask], dt[~mask] = math.nan, math.inf
    values = layer(x.requires_grad_(), dt, mask)
    assert_close(values[mask], expected)
    assert not values[~mask].any()
    weights = list(layer.parameters())
    by_x, *by_weights = torch.autograd.grad(values.sum(), [x, *weights])
    assert_close(by_weights, list(torch.autograd.grad(expected.sum(), weights)))
    assert not by_x[~mask].any()
    assert layer(x, dt)[~mask].isnan().all()


@forms
def test_function_transforms(dense):
    layer, x, dt = make(dense)
    assert_close(torch.vmap(layer)(x, dt), layer(x, dt))
    assert_close(torch.vmap(layer, (0, None))(x, dt[0]), layer(x, dt[:1]))
    expected = torch.func.jacrev(lambda x: formula(layer, x, dt[0]))(x[0])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(jacobian(layer)(x[0], dt[0]), expected)


@forms
def test_export(dense):
    layer, x, dt = make(dense)
    mask, batch = dt > 0.3, {0: torch.export.Dim("batch")}
    program = torch.export.export(layer, (x, dt, mask), dynamic_shapes=[batch] * 3)
    assert_close(program.module()(x[1:], dt[1:], mask[1:]), layer(x, dt, mask)[1:])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_has_the_same_values_and_its_own_tally(clone):
    layer, x, dt = make()
    layer(x, dt).sum().backward()
    twin = clone(layer)
    assert_close(twin(x, dt), layer(x, dt))
    assert not twin.tally.take().any()


def test_a_layer_built_without_memory_takes_loaded_weights():
    layer, x, dt = make()
    blank = WFB(3, 5, laplacian_weight=0.1, device="meta")
    blank.load_state_dict(layer.state_dict(), assign=True)
    blank(x, dt).sum().backward()
    assert blank.tally.take()[3, 0] == 24


@forms
def test_the_meta_device_gives_shapes(dense):
    with torch.device("meta"):
        layer = WFB(3, 5, dense=dense, laplacian_weight=0.1)
        values = layer(torch.randn(4, 3), 0.1)
        values.sum().backward()
    assert values.shape == (4, 5)
    assert layer.frequency.grad.is_meta


@forms
def test_phase_stays_accurate_in_half_precision(dense):
    layer, x, dt = WFB(3, 16, dense=dense), torch.randn(50, 3), 1000 + torch.rand(50)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(x, dt)
        mixed.sum().backward()
    assert_close(mixed, layer(x, dt), atol=1e-3, rtol=0)
    half = layer.bfloat16()(x.bfloat16(), dt)
    assert half.dtype == torch.bfloat16
    assert_close(half.float(), layer.float()(x.bfloat16().float(), dt), atol=0.05, rtol=0)


def test_a_hook_on_the_state_sees_it():
    layer, x, dt = make()
    seen = []
    layer.state.register_forward_hook(lambda module, inputs, output: seen.append(output))
    layer(x, dt)
    assert seen[0].abs().max() < 1


def test_projection_reaches_a_wave_field_and_counts_for_nothing(circle):
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = WFB(2, 48, laplacian_weight=0.1), nn.Linear(48, 2)

        def forward(self, x):
            return self.head(self.layer(x, 1.0))

    field = Field()
    assert project(field, circle).distance < 0.01
    assert field.layer.tallying
    assert not field.layer.tally.take().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WFB(3, 5, laplacian_rule="replace"), "positive laplacian_weight"),
        (lambda: WFB(3, 5, laplacian_rule="sum"), "Pass one of"),
        (lambda: WFB(3, 5, laplacian_weight=-1), "positive number"),
        (lambda: WFB(3, 1), "two channels"),
        (lambda: WFB(3, 5)(torch.ones(2, 4), 1), r"Expected \(\.\.\., 3\)"),
        (lambda: WFB(3, 5)(torch.ones(2, 3), 1, torch.ones(2)), "boolean mask"),
    ],
)
def test_bad_arguments_name_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def two_channels():
    """Channel 0 responds where x is 0, and channel 1 where it is π/2."""
    layer = WFB(1, 2, dense=True)
    values = {"wavenumber": [[1], [1]], "frequency": [1, 3], "phase_x": [math.tau, math.pi / 2]}
    layer.load_state_dict({k: torch.tensor(v).float() for k, v in values.items()}, strict=False)
    return layer


def test_the_table_and_plot_show_the_combined_parameters():
    layer = two_channels()
    assert inspection.parameters(layer).phase.tolist() == pytest.approx([0, math.pi / 2], abs=1e-6)
    assert plots.wave_parameters(layer).collections[-1].get_offsets().tolist() == [[1, 1], [1, 3]]


def test_correlations_follow_the_responding_channel():
    x = torch.linspace(0.1, 1.4, 20)[:, None, None]
    assert inspection.correlations(two_channels(), x, 0, -x[:, 0, 0]).frequency == pytest.approx(-1)


def test_interval_effects_keep_the_first_interval():
    dt = torch.tensor([[0.0, 1, 3]])
    effects = inspection.interval_effects(lambda dt: dt @ torch.tensor([100.0, 1, 0]), dt)
    assert effects.error.to_dict() == {
        "real": 1,
        "constant": 2,
        "reversed": 3,
        "halved": 0.5,
        "doubled": 2,
    }
    assert effects.change["doubled"] == 1
