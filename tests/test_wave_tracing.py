"""What the layers ask of torch's insides, and their answers when products are rounded."""

import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchdyn_torus import WFB, WaveComb, WaveMixture, WaveRegression
from torchdyn_torus.waves import ridge, tracing


class Answers(nn.Module):
    def forward(self, x):
        return x + torch.tensor([tracing.is_transformed(x), tracing.is_exporting()])


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).primal


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda f, x: f(x), [0, 0]),
        (lambda f, x: torch.vmap(f)(x[None])[0], [1, 0]),
        (lambda f, x: torch.func.vjp(f, x)[0], [1, 0]),
        (lambda f, x: torch.func.jvp(f, (x,), (x,))[0], [1, 0]),
        (dual, [1, 0]),
        (lambda f, x: torch.compile(f, fullgraph=True, backend="eager")(x), [0, 0]),
        (lambda f, x: torch.export.export(f, (x,)).module()(x), [0, 1]),
    ],
    ids=["eager", "vmap", "vjp", "jvp", "dual", "compile", "export"],
)
def test_each_tool_is_recognised(run, expected):
    assert run(Answers(), torch.zeros(2)).tolist() == expected


def test_a_backward_pass_and_its_batching_are_recognised():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(
        lambda g: seen.append(
            (tracing.is_in_backward(), tracing.is_batched(g) or tracing.is_transformed())
        )
    )

    def pull(upstream, **options):
        return torch.autograd.grad(y, x, upstream, retain_graph=True, **options)

    pull(torch.ones(2))
    pull(torch.eye(2), is_grads_batched=True)
    torch.vmap(pull)(torch.eye(2))
    assert seen == [(True, False), (True, True), (True, True)]
    assert not tracing.is_in_backward()


class RoundedProducts(TorchDispatchMode):
    """Cuts the factors of float32 matrix products to the ten bits that TF32 keeps."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "baddbmm") and args[-1].dtype == torch.float32:
            cut = [(v.view(torch.int32) & -(2**13)).view(torch.float32) for v in args[-2:]]
            args = *args[:-2], *cut
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=["for all backends", "for CUDA"])
def under_tf32(request):
    def run(call):
        if request.param == "for all backends":
            torch.set_float32_matmul_precision("high")
        elif torch.__version__ >= "2.9":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        else:
            torch.backends.cuda.matmul.allow_tf32 = True
        try:
            with RoundedProducts():
                return call()
        finally:
            torch.set_float32_matmul_precision("highest")

    return run


@pytest.mark.parametrize("grad", [False, True])
def test_tf32_leaves_the_phase_of_long_intervals(under_tf32, grad):
    layer, x, dt = WFB(3, 16, dense=True), torch.zeros(50, 3), 100 * torch.rand(50)
    with torch.set_grad_enabled(grad):
        assert_close(under_tf32(lambda: layer(x, dt)), layer(x, dt), atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [20, 200])
@pytest.mark.parametrize("build", [WaveRegression, WaveComb, WaveMixture])
def test_tf32_leaves_a_fit_with_little_noise(under_tf32, build, length):
    layer, t = build(16, max_frequency=2.0), 5 * torch.rand(3, length)
    for name, parameter in layer.named_parameters():
        if name.endswith("log_noise"):
            nn.init.constant_(parameter, math.log(1e-4))
    x = (1.3 * t).sin()[..., None]
    values = under_tf32(lambda: layer(x, t, t))
    assert_close(values.double(), layer.double()(x, t.double(), t.double()), atol=1e-4, rtol=0)
    assert not tracing.may_round_products()


def test_a_matrix_with_no_cholesky_factor_gives_nan():
    grams = torch.tensor([[[1.0, 2], [2, 1]], [[2, 1], [1, 2]]])
    system = ridge.System(grams, torch.zeros(1))
    assert system.inverse()[0].isnan().all()
    assert_close(system.inverse()[1], grams[1].inverse())
    assert_close(system.log_determinant(), torch.tensor([math.nan, 3]).log(), equal_nan=True)
