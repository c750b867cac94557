"""The correction under a Trainer. Unless a test passes the callback, the entry point does."""

from functools import partial

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from torchdyn_torus import WFB, LaplacianCorrection, TorusRegularizer
from torchdyn_torus.plugins import entry

import training
from wave_formula import SELECTED, correction, formula

GENERATOR = torch.Generator().manual_seed(0)
X, DT = torch.randn(12, 4, 3, generator=GENERATOR), torch.rand(12, 4, generator=GENERATOR)
# Even and odd rows, which two processes share out, have very different counts.
MASK = torch.tensor([0.9, 0.3]).repeat(6)[:, None] > DT


def fresh():
    torch.manual_seed(0)
    return WFB(3, 5, laplacian_weight=0.5)


def expected(factor=1.0, clip=None):
    """The weights after one step of gradient descent at a rate of 1."""
    layer = fresh()
    (formula(layer, X[MASK], DT[MASK]).sum() / len(X)).backward()
    for name, term in correction(layer, X[MASK], DT[MASK]).items():
        getattr(layer, name).grad += factor * term
    if clip:
        nn.utils.clip_grad_norm_(layer.parameters(), clip)
    return parameters_to_vector(weight - weight.grad for weight in layer.parameters())


class Logic:
    def __init__(self, optimizer=torch.optim.SGD):
        super().__init__()
        self.layer, self.make_optimizer = fresh(), optimizer

    def training_step(self, batch, index):
        return self.layer(*batch).sum() / len(batch[0])

    def validation_step(self, batch, index):
        with torch.enable_grad():
            self.layer(3 * batch[0], batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=1.0)


class Model(Logic, lightning.LightningModule):
    pass


class OldModel(Logic, pytorch_lightning.LightningModule):
    pass


class TwoOptimisers(Model):
    """It first makes a backward pass that it throws away."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.layer(5 * batch[0], batch[1]).sum())
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        rest = [weight for weight in self.parameters() if weight is not self.layer.amplitude_t]
        return [torch.optim.SGD(group, lr=1.0) for group in ([self.layer.amplitude_t], rest)]


def stepped(model, *callbacks, batch=12, **options):
    loader = DataLoader(TensorDataset(X, DT, MASK), batch)
    training.trainer(*callbacks, **{"max_epochs": 1, **options}).fit(model, loader, loader)
    return parameters_to_vector(model.layer.parameters())


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Model, {}),
        (OldModel, {"host": pytorch_lightning}),
        (Model, {"batch": 4, "accumulate_grad_batches": 3}),
        (Model, {"precision": "bf16-mixed"}),
        (TwoOptimisers, {}),
    ],
    ids=["plain", "older namespace", "accumulation", "bf16", "manual"],
)
def test_one_step(build, options):
    assert_close(stepped(build(), **options), expected())


def test_clipping_includes_the_correction():
    assert_close(stepped(Model(), gradient_clip_val=0.1), expected(clip=0.1))


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler(fused):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    model = Model(partial(torch.optim.SGD, fused=fused))
    assert_close(stepped(model, plugins=[plugin]), expected())


def test_the_users_schedule_wins_and_twins_act_once():
    twins = [LaplacianCorrection(lambda step: step + 3), LaplacianCorrection()]
    assert_close(stepped(Model(), *twins), expected(factor=3))


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("TORCHDYN_TORUS", "off")
    assert_close(stepped(Model()), expected(factor=0))


def test_an_unknown_choice_only_warns(monkeypatch):
    monkeypatch.setenv("TORCHDYN_TORUS", "regulariser")
    with pytest.warns(UserWarning, match="ignored"):
        assert [type(callback) for callback in entry.callbacks()] == [LaplacianCorrection]


def test_beside_the_torus_regulariser(circle):
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = WFB(2, 48, laplacian_weight=1.0), nn.Linear(48, 2)

        def forward(self, x):
            return self.head(self.layer(x, 1.0))

    t = 0.1 * torch.arange(4)
    x, gradients = circle.forecast(torch.randn(8, 2), t), []
    for callbacks in ([], [TorusRegularizer(torus=circle, max_steps=100)]):
        torch.manual_seed(0)
        model = training.Learner(t, Field())
        training.trainer(*callbacks, max_steps=3).fit(model, *[training.loader(x)] * 2)
        gradients.append([getattr(model.net.layer, name).grad for name in SELECTED])
    assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_with_unequal_masks_step_like_one():
    options = {"strategy": "ddp_spawn", "devices": 2, "accumulate_grad_batches": 2}
    assert_close(stepped(Model(), batch=3, **options), expected())
