"""`regularize` and `Regularizer`, with no Trainer."""

import logging
import subprocess
import sys

import pytest
import torch
import torchdiffeq
from test_attractors import error, on_rings
from test_forcing import Forced, orbit, recordings
from torch import nn

from torchdyn_torus import NoTorusWarning, Regularizer, SolverWarning, Torus, project, regularize

from cycle import CIRCLE, CLEAN, GOOD, Spring, T, X, miss, same
from systems import STEP, SYSTEMS, forecast_error, record
from training import network, neural_ode


def solver(net, **options):
    return lambda x, t: torchdiffeq.odeint(lambda _, y: net(y), x, t, **options)


def train(net, steps):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (solver(net, method="rk4")(X[:, 0], T).transpose(0, 1) - X).square().mean().backward()
        optimizer.step()


def test_it_imports_no_trainer():
    script = (
        "import sys, torch\nfrom torchdyn_torus import regularize\nt = torch.arange(99) / 5\n"
        "layers = torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)\n"
        "x = torch.stack([t.cos(), t.sin()], 1)\n"
        "assert regularize(torch.nn.Sequential(*layers), t, x).succeeded\nprint(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not {"lightning", "pytorch_lightning", "torchdyn"} & set(done.stdout.split())
    assert "Pass rate=0" in done.stderr


def test_transients_are_learned_even_where_no_rate_may_be_imposed():
    system, net = SYSTEMS["van der Pol"], network(2)
    report = regularize(net, *record(system, samples=41, kick=0.2), rate=0)
    assert report.measured_rate == pytest.approx(1.0594, rel=0.05)
    assert forecast_error(system, net) < 0.05
    assert error(net, record(system, 32, 41, noise=0, kick=0.2, seed=1)[1]) < 0.02


def test_each_of_two_attractors_holds_phase():
    net, x = network(2), on_rings((32, 32), 31)
    regularize(net, STEP * torch.arange(31), x + 0.01 * torch.randn_like(x))
    assert error(net, on_rings((4, 4), 500)) < 0.05


def test_a_forced_field_holds_phase_under_another_librarys_steps():
    field, t = Forced(1.5), 0.1 * torch.arange(600)
    regularize(field, t[:61], recordings(1.5), forcing=1.5, step=0.1)
    truth = orbit(1.5, torch.arange(6.0)[:, None], t)
    guess = torchdiffeq.odeint(field, truth[:, 0], t, method="rk4").transpose(0, 1)
    assert (guess - truth).square().mean().sqrt() < 0.02


def test_the_solvers_step_is_given_or_else_that_of_a_neural_odes_samples():
    net, node = network(2, 32), neural_ode(network(2, 32), "euler")
    regularize(net, T, X, step=0.1, solver="euler")
    assert miss(solver(net, method="euler")) < GOOD
    assert str(regularize(node, T, X).stepping) == "euler steps of 0.1"
    assert miss(node.trajectory) < GOOD
    with pytest.warns(SolverWarning, match="tolerances near"):
        regularize(neural_ode(network(2, 32), "dopri5"), T, X)


def test_looking_between_epochs_changes_neither_training_nor_the_result():
    net, plain = network(2, 32), network(2, 32)
    regularizer, reports = Regularizer(net, T, X, every=4), []
    for epoch in range(1, 4):
        train(net, 2)
        with regularizer.applied(2 * epoch):
            assert miss(solver(net)) < GOOD
        reports.append(regularizer.projection)
    train(plain, 6)
    assert same(net, plain)
    assert reports[0] is reports[1] is not reports[2]
    regularizer.finish(), regularize(plain, T, X)
    assert same(net, plain)


def test_samples_that_are_cycles_apart_are_no_reason_to_keep_the_old_weights():
    net, t = network(2, 32), 600 * torch.rand(150).double().sort().values
    assert regularize(net, t, CIRCLE(2 * t[:, None]) + 0.002 * torch.randn(150, 2)).succeeded
    assert miss(solver(net)) < GOOD


def test_on_noise_it_warns_and_changes_nothing():
    net = network(2, 32)
    with pytest.warns(NoTorusWarning):
        report = regularize(net, T, torch.randn_like(X))
    assert not report.succeeded
    assert "No torus describes" in repr(report)
    assert same(net, network(2, 32))


@pytest.mark.parametrize(
    ("build", "options", "line"),
    [
        (lambda: network(2, 32), {}, "Pass rate=0"),
        (lambda: network(2, 32), {"rate": 1}, None),
        (Spring, {}, "since it has learnable constants"),
    ],
)
def test_one_line_says_what_was_assumed(caplog, build, options, line):
    regularizer = Regularizer(net := build(), T, X, **options)
    logging.disable(logging.NOTSET)
    try:
        for _ in range(2):
            train(net, 1)
            regularizer.finish()
    finally:
        logging.disable(logging.INFO)
    assert [line in message for message in caplog.messages] == [True] * (line is not None)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize(
    ("scale", "center", "slowness"),
    [(100, 500, 100), (0.01, 0, 0.01), (torch.tensor([300, 0.02]), torch.tensor([0, 1.0]), 1)],
)
def test_raw_units_need_no_scaling(activation, scale, center, slowness):
    net = network(2, 32)
    net[1], net[3] = activation(), activation()
    keys = list(net.state_dict())
    assert regularize(net, slowness * T, center + scale * X).succeeded
    assert miss(solver(lambda x: net(center + scale * x) * slowness / scale, method="rk4")) < GOOD
    assert list(net.state_dict()) == keys


def test_a_field_that_holds_a_torus_in_raw_units_is_left_alone():
    net = network(2, 32)
    torus = Torus.from_series(CIRCLE.frequencies / 50, CIRCLE.wavevectors, 90 * CIRCLE.coefficients)
    project(net, torus)
    before = net(90 * CLEAN[:, 0])
    assert project(net, torus).steps == 0
    assert (net(90 * CLEAN[:, 0]) - before).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "either"), ({"t": T}, "either"), ({"t": T, "x": X, "rate": -1}, "or 0 to impose none")],
)
def test_bad_arguments_name_the_remedy(arguments, message):
    with pytest.raises(ValueError, match=message):
        regularize(network(2), **arguments)
