"""The paths of a user who has an accelerator, or has changed torch's global settings."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchdyn_torus import (
    WFB,
    NormalFrameMonitor,
    Torus,
    TorusLoss,
    TorusRegularizer,
    find_torus,
    fit_torus,
    normal_frame,
    project,
    regularize,
)
from torchdyn_torus.waves import inspection

from cycle import CIRCLE, CLEAN, GOOD, Spring, T, X, fit, holds_phase, learner, miss, same
from systems import rotors
from training import Learner, network, neural_ode

pytestmark = pytest.mark.device


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.uniform_(generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_the_device_refuses_what_real_ones_do(device, misuse):
    with pytest.raises((RuntimeError, TypeError)):
        misuse(torch.ones(2, device=device))


def test_collecting_validating_saving_and_monitoring(device, tmp_path):
    data = DataLoader(TensorDataset(X, T.expand(len(X), -1)), 64)
    regularizer, monitor = TorusRegularizer(), NormalFrameMonitor()
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    model = fit(learner(), regularizer, monitor, saver, data=data, validate=True, max_steps=2)
    assert holds_phase(model)
    assert regularizer.projection.loss < regularizer.projection.loss_before / 100
    assert monitor.history[-1].status == "attracting"
    path = tmp_path / "step=1.ckpt"
    resumed = fit(learner(), TorusRegularizer(), data=data, checkpoint=path, max_steps=2)
    assert same(resumed, model)


def test_refining(device):
    assert holds_phase(fit(Learner(T, Spring()), TorusRegularizer(T, X)))


def test_the_monitor_alone_sees_a_field_that_uses_a_tensor_of_others(device):
    gain, monitor = torch.ones(2, device=device), NormalFrameMonitor()

    class Borrowing(nn.Module):
        def __init__(self):
            super().__init__()
            self.size = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            return self.size * gain * rotors(-2.0)(x)

    fit(Learner(T, Borrowing()), monitor, max_steps=1)
    assert float(monitor.history[-1].exponents) == pytest.approx(-1, abs=0.02)


@pytest.mark.parametrize("own", [False, True], ids=["the callback's", "a submodule"])
def test_the_collocation_loss(device, own):
    class Owning(Learner):
        def loss(self, x):
            return super().loss(x) + self.term(self.node)

    model = Owning(T, network(2, 32)) if own else learner()
    model.term = TorusLoss(CIRCLE)
    before = model.term(model.net).item()
    fit(model, *[TorusRegularizer(torus=CIRCLE, loss={}, project=False)] * (not own))
    assert model.term(model.net).item() < 0.8 * before


def test_a_wave_layer_is_inspected(device):
    layer = WFB(2, 4)
    expected = inspection.parameters(layer)
    assert inspection.parameters(layer.to(device)).equals(expected)


def test_the_functions_under_a_default_device(device):
    with torch.device(device):
        node, t, x = neural_ode(network(2, 32)), T.to(device), X.to(device)
        fitted = fit_torus(t, x)
        assert (fitted.predict(t, band=0.9).mean - CLEAN).abs().max() < 0.01
        assert regularize(node, t, x).succeeded
        assert project(node, fitted.torus, step=0.1).succeeded
        torus = find_torus(node, x[0, 0])
        frame = normal_frame(node, torus)
        assert float(frame.exponents) == pytest.approx(-1, abs=0.1)
        assert frame.frame(torch.zeros(3, 1)).shape == (3, 2, 1)
        assert frame.rates(torch.zeros(3, 1)).shape == (3, 1, 1)
        assert (torus.forecast(x[:, 0], t) - x).abs().max() < 0.02
        assert torus.distance(x).max() < 0.02
        assert TorusLoss(torus)(node).device == device
        circle = Torus.from_function(lambda a: torch.cat([a.cos(), a.sin()], 1), [1.0])
        assert circle.velocity(torch.zeros(1, 1)).tolist() == [pytest.approx([0, 1], abs=1e-6)]
        assert torch.get_default_device() == device
    assert miss(node.cpu().trajectory) < GOOD


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it came with torch 2.9")
@pytest.mark.parametrize("setting", ["matmul precision", "fp32_precision"])
def test_tf32_is_off_while_we_compute_and_is_then_as_it_was(setting):
    matmul, net, seen = torch.backends.cuda.matmul, network(2, 32), set()
    net.register_forward_pre_hook(lambda *_: seen.add((matmul.fp32_precision, matmul.allow_tf32)))
    try:
        if setting == "fp32_precision":
            torch.backends.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("high")
        regularize(net, T, X)
        assert seen == {("ieee", False)}
        assert matmul.fp32_precision == "tf32"
        assert setting == "fp32_precision" or torch.get_float32_matmul_precision() == "high"
        torch.backends.fp32_precision = "none"
        assert setting != "fp32_precision" or matmul.fp32_precision == "none"
        assert torch.backends.cudnn.allow_tf32  # This raises if a setting was left behind.
    finally:
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
