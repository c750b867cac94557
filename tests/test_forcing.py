"""ṙ = r(1 + r(cos wt − 1)) with a unit rotation, whose torus is known, with the exponent −1."""

import math

import pytest
import torch
from torch import nn

from torchdyn_torus import NormalFrameMonitor, Torus, TorusRegularizer, project
from torchdyn_torus.fields import Field
from torchdyn_torus.fields.forcing import fundamental
from torchdyn_torus.stability.report import survey

from cycle import fit
from training import Learner, loader, network, neural_ode

T = 0.1 * torch.arange(61)


def radius(w, phase):
    return (1 + w**2) / (1 + w**2 - phase.cos() - w * phase.sin())


def orbit(w, angles, t, kick=0.0):
    """1/r obeys a linear equation, so a kick to it decays as e^{−t}."""
    r = 1 / (1 / radius(w, w * t) + kick * (-t).exp())
    return r[..., None] * torch.stack([(angles + t).cos(), (angles + t).sin()], -1)


def exact_torus(w):
    def embedding(theta):
        circles = torch.stack([theta.cos(), theta.sin()], -1)
        return torch.cat([radius(w, theta[:, 1:]) * circles[:, 0], circles[:, 1]], 1)

    return Torus.from_function(embedding, [1, w])


class Forced(nn.Module):
    def __init__(self, w, features=lambda wt, x: torch.stack([wt.cos(), wt.sin()], -1)):
        super().__init__()
        self.w, self.features = w, features
        self.net = nn.Sequential(*network(4)[:-1], nn.Linear(64, 2))

    def forward(self, t, x, args=None):
        clock = self.features(self.w * t, x).reshape(-1, 2).expand(len(x), 2).to(x)
        return self.net(torch.cat([x, clock], 1))


@torch.no_grad()
def error(node, w, kick=0.0):
    t = 0.1 * torch.arange(600)
    truth = orbit(w, torch.arange(6.0)[:, None], t, kick)
    return float((node.trajectory(truth[:, 0], t).transpose(0, 1) - truth).square().mean().sqrt())


def recordings(w, kick=0.0):
    x = orbit(w, math.tau * torch.rand(32, 1), T, kick * (2 * torch.rand(32, 1) - 1))
    return x + 0.01 * torch.randn_like(x)


@pytest.mark.parametrize("w", [math.sqrt(2), 1.5], ids=["quasiperiodic", "resonant"])
@pytest.mark.device
def test_a_forced_field_holds_phase(w):
    regularizer = TorusRegularizer(forcing=w)
    model = fit(Learner(T, Forced(w)), regularizer, data=loader(recordings(w)), max_steps=2)
    assert error(model.node, w) < 0.03
    assert regularizer.torus.frequencies.tolist() == pytest.approx([1, w], rel=1e-3)


def test_forced_transients_give_the_exponent():
    w, monitor = math.sqrt(2), NormalFrameMonitor()
    x = recordings(w, kick=0.4)
    model = Learner(T, Forced(w))
    fit(model, TorusRegularizer(T, x, forcing=w), monitor, data=loader(x), max_steps=2)
    assert error(model.node, w, kick=0.3) < 0.03
    assert monitor.history[-1].exponents.tolist() == pytest.approx([-1], abs=0.1)


@pytest.mark.parametrize("w", [math.sqrt(2), 1.5])
def test_the_monitor_gives_the_true_fields_exponent(w):
    def field(t, x):
        growth = 1 + x.norm(dim=1, keepdim=True) * ((w * t).cos() - 1)
        return growth * x + torch.stack([-x[:, 1], x[:, 0]], 1)

    report = survey(Field(field, w), None, [exact_torus(w)], None, 0)
    assert report.exponents.tolist() == pytest.approx([-1], abs=1e-3)


def test_a_field_that_takes_only_one_time_at_once_is_projected():
    node = neural_ode(
        Forced(1.3, lambda wt, x: (wt - torch.tensor([0, math.pi / 2])).view(2).cos())
    )
    project(node, exact_torus(1.3), forcing=1.3, step=0.1, max_steps=50)
    assert error(node, 1.3) < 0.05


@pytest.mark.parametrize(
    ("field", "forcing", "message"),
    [
        (Forced(1.1), 1.3, "does not repeat"),
        (Forced(1.3, lambda wt, x: torch.tensor([math.cos(wt), math.sin(wt)])), 1.3, "math"),
        (Forced(1.1), 1.1, "does not turn with the forcing"),
        (Forced(1.3), [1.3, math.e], "no common period"),
    ],
)
def test_an_unusable_forcing_names_the_cause(field, forcing, message):
    with pytest.raises(ValueError, match=message):
        project(field, exact_torus(1.3), forcing=forcing)


def test_harmonics_share_their_fundamental():
    assert fundamental([3.0, 2.0, 4.5]) == pytest.approx(0.5)
