"""Facts about torchdyn and Lightning that the package relies on, and its own layering."""

import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

import torchdyn_torus
from torchdyn_torus.fields import Field
from torchdyn_torus.fields.stepping import SOLVERS, advance
from torchdyn_torus.plugins import host
from torchdyn_torus.training.solves import SolverWatch

from training import Learner, loader, network, neural_ode, trainer

T, X = 0.1 * torch.arange(3), torch.ones(8, 3, 2)


@pytest.mark.parametrize("solver", SOLVERS.values())
def test_our_steps_are_torchdyns_at_torchdyns_stage_times(solver):
    node, x = neural_ode(lambda t, x, args: t.sin() * x.flip(1), solver), torch.randn(5, 2)
    ours = advance(lambda share, y: node.vf(torch.tensor(1 + share / 2), y), x, 0.5, solver, True)
    assert_close(ours, node.trajectory(x, torch.tensor([1, 1.5]))[-1])


def test_the_field_of_a_second_order_ode_includes_the_velocities():
    x = torch.randn(5, 4)
    assert torch.equal(Field(neural_ode(torch.nn.Linear(4, 2), order=2))(x)[:, :2], x[:, 2:])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x,
        lambda t, x: -x,
        lambda s, y: -y,
        lambda x, t=0: -x,
        lambda x, gain=1: -gain * x,
    ],
)
def test_functions_of_state_or_of_time_and_state(function):
    assert Field(function)(torch.ones(1, 1)) == -1


def test_a_descending_t_span_is_seen_as_it_was_passed():
    for solver in ("rk4", "dopri5"):
        watch = SolverWatch(node := neural_ode(network(2), solver), None, None)
        watch.open()
        node.trajectory(X[:, 0], -T), node(X[:, 0], T)
        watch.close()
        assert [span.tolist() for _, span in watch.calls] == [(-T).tolist(), T.tolist()]
        assert not {"step", "sync_device_dtype"} & set(vars(node.solver))


@pytest.mark.parametrize("limit", [{"max_steps": 5}, {"max_epochs": 2}])
def test_the_last_step_is_known_when_it_ends(limit):
    flags = []
    watcher = LambdaCallback(
        on_train_batch_end=lambda run, *_: flags.append(host.is_last_step(run))
    )
    trainer(watcher, **limit).fit(Learner(T, network(2)), loader(X, 3))
    assert flags == [False] * (len(flags) - 1) + [True]


def test_weights_only_checkpoints_skip_the_callbacks_hook(tmp_path):
    calls = []
    runner = trainer(LambdaCallback(on_save_checkpoint=lambda *_: calls.append(1)), max_steps=1)
    runner.fit(Learner(T, network(2)), loader(X))
    runner.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    assert not calls


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import torchdyn_torus", ["torch"]),
        ("import torchdyn_torus.cli.app", ["torch", "pandas"]),
        ("from torchdyn_torus import fit_torus, project", ["lightning", "torchdyn"]),
    ],
)
def test_imports_load_no_more_than_they_need(statement, absent):
    script = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(absent) & set(loaded)


def test_every_public_name_loads():
    for name in torchdyn_torus.__all__:
        assert getattr(torchdyn_torus, name).__name__ == name
