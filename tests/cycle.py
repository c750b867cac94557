"""Noisy recordings of one cycle, and the check that a trained model forecasts it."""

import math

import torch
from torch import nn

from torchdyn_torus import Torus

from training import Learner, loader, network, trainer

CIRCLE = Torus.from_function(lambda theta: torch.cat([theta.cos(), -theta.sin()], 1), [2.0])
T = 0.1 * torch.arange(9)
CLEAN = CIRCLE(math.tau * torch.linspace(0, 1, 65)[:-1, None, None] + 2 * T[:, None])
X = CLEAN + 0.002 * torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))
HORIZON = 0.1 * torch.arange(301)
# Plain training misses by more than 0.5 after the few steps that these tests take.
GOOD = 0.05


class Spring(nn.Module):
    """A spring with a stiffness to learn, and a network for the rest."""

    def __init__(self):
        super().__init__()
        self.stiffness, self.rest = nn.Parameter(torch.tensor(1.5)), network(2, 32)

    def forward(self, x):
        return self.stiffness * torch.stack([x[:, 1], -x[:, 0]], 1) + 0.3 * self.rest(x)


def learner(**ode):
    return Learner(T, network(2, 32), **ode)


def fit(model, *callbacks, data=None, validate=False, checkpoint=None, **options):
    data = loader(X, 32) if data is None else data
    runner = trainer(*callbacks, **{"max_steps": 4, **options})
    runner.fit(model, data, data if validate else None, ckpt_path=checkpoint)
    return model


@torch.no_grad()
def miss(trajectory, dtype=torch.float32, horizon=HORIZON):
    """The largest error, over ten cycles, of a function like `NeuralODE.trajectory`."""
    start = CLEAN[::16, 0].to(dtype)
    guess = trajectory(start, horizon.to(dtype)).transpose(0, 1)
    return float((guess - CIRCLE.forecast(start, horizon)).norm(dim=-1).max())


def holds_phase(model):
    return miss(model.eval().node.trajectory, next(model.parameters()).dtype) < GOOD


def same(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
