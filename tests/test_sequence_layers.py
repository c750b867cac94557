"""What the sequence layers share: time, starting frequencies and torch's tools."""

import copy
import math
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from torchdyn_torus import Torus, WaveComb, WaveMixture, WaveRegression, WaveScan, fit_torus

LAYERS = {
    "scan": partial(WaveScan, 2),
    "regression": WaveRegression,
    "comb": WaveComb,
    "mixture": WaveMixture,
}
with_a_bank = pytest.mark.parametrize("build", ["scan", "regression"], indirect=True)
# The mixture adds no operation of note to its two layers, and is slow to trace.
parts = pytest.mark.parametrize(
    "build",
    ["scan", "regression", "comb", pytest.param("mixture", marks=pytest.mark.slow)],
    indirect=True,
)


@pytest.fixture(params=LAYERS)
def build(request):
    return LAYERS[request.param]


@pytest.fixture
def layer(build):
    return build(3, max_frequency=4.0, dtype=torch.float64)


def data(length=9):
    x, t = torch.randn(4, length, 2).double(), torch.rand(4, length).double().cumsum(1)
    return x, t, torch.rand(4, length) < 0.8


def arguments(layer, x, t, mask=None):
    return (
        (x, t, mask)
        if isinstance(layer, WaveScan)
        else (x, t, t[..., 2:4] + (t[..., -1:] - t[..., :1]), mask)
    )


def call(layer, *inputs):
    return layer(*arguments(layer, *inputs))


def test_the_unit_and_origin_of_time_do_not_matter(build):
    layer, (x, t, mask) = build(3, max_frequency=4.0), data()
    expected = call(layer, x, t, mask)
    assert_close(call(layer, x, t + 1e9, mask), expected)
    torch.manual_seed(0)
    slow = build(3, max_frequency=4e-6)
    assert_close(call(slow, x, 1e6 * t, mask), expected)


@pytest.mark.parametrize(
    ("stamps", "top"),
    [
        (lambda t: (t + 1.7e9).float(), 4.0),
        (lambda t: (1e4 * t + 1.7e9).float(), 0.01),
        (lambda t: (60 * t + 1.7e9).float(), 1e-4),
        (lambda t: (t + 100).bfloat16(), 4.0),
    ],
    ids=["all made equal", "sparse, for fast waves", "dense, for slow waves", "bfloat16"],
)
def test_coarse_times_are_refused_or_give_nan_when_traced(build, stamps, top):
    layer, (x, t, _) = build(3, max_frequency=top), data()
    with pytest.raises(ValueError, match=r"t is b?float\d+, which rounds .* subtract their origin"):
        call(layer, x, stamps(t))
    assert torch.vmap(partial(call, layer))(x, stamps(t))[:, 1:].isnan().all()


@parts
def test_compiled_code_takes_float32_times_and_gives_nan_for_coarse_ones(build):
    torch.compiler.reset()
    layer, (x, t, _) = build(3, max_frequency=4.0), data()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    values = compiled(*arguments(layer, x, t.float()))
    assert_close(values, call(layer, x, t.float()), atol=1e-4, rtol=0)
    assert compiled(*arguments(layer, x, t.float() + 1.7e9))[:, 1:].isnan().all()


def test_float32_times_that_are_fine_enough_pass(build):
    layer, (x, t, mask) = build(3, max_frequency=4.0), data()
    mask[:, 2:4], mask[:, [0, -1]] = True, True
    for fine in (t.float(), (1 + 1e-7 * t).float(), torch.full((4, 9), 1e4)):
        values = call(layer, x, fine.where(mask, 1.7e9), mask)
        assert_close(
            values, call(layer, x, fine.double().where(mask, 1.7e9), mask), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("build", ["regression", "comb"], indirect=True)
def test_coarse_queries_are_refused(layer):
    x, t, _ = data()
    t = t + 1.7e9
    for use in (partial(layer, x, t), layer.spectrum(x, t).at):
        with pytest.raises(ValueError, match="query is float32"):
            use(t[:, :1].float())


def test_the_meta_device_gives_shapes(build):
    x, t, mask = data()
    expected = call(build(3, max_frequency=4.0), x, t, mask).shape
    inputs = (value.to("meta") for value in (x, t.float(), mask))
    assert call(build(3, max_frequency=4.0, device="meta"), *inputs).shape == expected


def test_integer_times_stay_exact(layer):
    x, t = data()[0], torch.arange(9)
    assert_close(call(layer, x, t + 2**60), call(layer, x, t.double()))


@pytest.mark.parametrize("masked", [False, True])
def test_shared_times_and_any_batch_axes(layer, masked):
    x, t, mask = data()
    expected = call(layer, x, t[0].expand(4, -1), mask if masked else None)
    for view in (lambda v: v, lambda v: v[0], lambda v: v.unflatten(0, (2, 2)), lambda v: v[:0]):
        assert_close(call(layer, view(x), t[0], view(mask) if masked else None), view(expected))


@pytest.mark.parametrize("length", [5, 7])
@parts
def test_first_second_forward_and_batched_derivatives(layer, length):
    x, t, mask = data(length)
    names = [name for name, _ in layer.named_parameters()]

    def function(x, t, *weights):
        weights = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(layer, weights, arguments(layer, x, t, mask[:2]))

    inputs = [v.detach().requires_grad_() for v in (x[:2], t[0], *layer.parameters())]
    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, **checks)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("length", [5, 7])
def test_function_transforms(layer, length):
    x, t, mask = data(length)
    function = partial(call, layer)
    assert_close(torch.vmap(function)(x, t, mask), function(x, t, mask))
    assert_close(torch.vmap(function, (0, None))(x, t[0]), function(x, t[0]))
    assert_close(torch.vmap(function, (None, 0))(x[0], t), function(x[0].expand_as(x), t))
    expected = torch.autograd.functional.jacobian(function, (x[0], t[0]))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(jacobian(function, (0, 1))(x[0], t[0]), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@parts
def test_one_compiled_graph_serves_every_length(layer, backend):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for length, stance in [(9, "default"), (14, "fail_on_recompile"), (71, "fail_on_recompile")]:
        x, t, mask = data(length)
        for value in (x, t, mask):
            torch._dynamo.mark_dynamic(value, 1)
        with torch.compiler.set_stance(stance):
            results = compiled(*arguments(layer, x, t, mask)), call(layer, x, t, mask)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(v.square().sum(), layer.parameters()) for v in results))


@parts
def test_export(layer):
    inputs, batch = arguments(layer, *data()), {0: torch.export.Dim("batch")}
    program = torch.export.export(layer, inputs, dynamic_shapes=[batch] * len(inputs))
    assert_close(program.module()(*(v[1:] for v in inputs)), layer(*inputs)[1:])


def test_phase_stays_accurate_in_half_precision(build):
    layer, (x, t, mask) = build(4, max_frequency=4.0), data()
    x, t = x.bfloat16(), (1000 + t).float()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = call(layer, x, t, mask)
        mixed.sum().backward()
    assert_close(mixed, call(layer, x, t, mask))
    half = call(layer.bfloat16(), x, t, mask)
    assert half.dtype == torch.bfloat16
    assert_close(half.float(), call(layer.float(), x, t, mask), atol=0.02, rtol=0.02)


def test_copies_and_stored_weights_carry_the_frequencies(build, layer):
    inputs, blank = data(), build(3, max_frequency=1.0, device="meta")
    blank.load_state_dict(layer.state_dict(), assign=True)
    for twin in (blank, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(call(twin, *inputs), call(layer, *inputs))


@with_a_bank
def test_a_torus_gives_its_frequencies_then_its_strongest_modes(build):
    def embedding(theta):
        a, b = theta.T
        return (a.cos() + b.cos() + 0.1 * (2 * b).sin() + 0.3 * (a - b).sin())[:, None]

    torus = Torus.from_function(embedding, [1, 2.5])
    assert build(3, frequencies=torus).frequencies.tolist() == [1, 2.5, 1.5]
    assert build(5, frequencies=torus).frequencies.tolist() == [1, 2.5, 1.5, 5, 2.5]
    assert build(5, frequencies=torus, max_frequency=3).frequencies.tolist() == [
        1,
        2.5,
        1.5,
        0.75,
        2.25,
    ]


def test_the_layers_load_nothing_heavier_than_torch():
    statement = "from torchdyn_torus import WFB, WaveMixture, WaveScan"
    script = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"scipy", "pandas", "lightning", "torch._dynamo"} & set(loaded)


def test_a_fit_gives_frequencies_that_forecast():
    t = 60 * torch.rand(200).double()
    fit = fit_torus(t, (1.3 * t).sin() + 0.4 * (2.6 * t).cos() + 0.01 * torch.randn(200))
    t, query = t[:30], torch.linspace(60, 100, 9).double()
    x, truth = ((1.3 * s + 1).sin() + 0.4 * (2.6 * s + 2).cos() for s in (t, query))
    values = WaveRegression(4, frequencies=fit)(x[:, None], t, query)
    assert_close(values[:, 0].double(), truth, atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass max_frequency"),
        ({"max_frequency": math.nan}, "positive number"),
        ({"frequencies": [1, -2]}, "list of positive numbers"),
        ({"frequencies": [1, 2, 3, 4]}, "as many channels"),
    ],
)
@with_a_bank
def test_bad_settings_name_the_remedy(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(3, **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, t, mask: (x.transpose(0, 1), t[0]), "time first"),
        (lambda x, t, mask: (x[..., 0], t), "single feature"),
        (lambda x, t, mask: (x, t[..., None]), r"t has shape \(4, 9, 1\)"),
        (lambda x, t, mask: (x[:, :0], t[:, :0]), "at least one time"),
        (lambda x, t, mask: (x, t, mask.float()), "boolean mask"),
    ],
)
def test_bad_shapes_name_the_remedy(layer, spoil, message):
    with pytest.raises(ValueError, match=message):
        call(layer, *spoil(*data()))
