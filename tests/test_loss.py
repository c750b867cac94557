import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from torchdyn_torus import Torus, TorusLoss, TorusRegularizer, find_torus, normal_frame

from systems import SYSTEMS, rotors
from training import Learner, loader, network, trainer

TWO = SYSTEMS["two rotors"].field


def test_the_true_field_has_no_loss(clifford):
    assert TorusLoss(clifford)(TWO) < 1e-20


def test_a_frequency_error_is_the_invariance_term(circle):
    loss = TorusLoss(circle)
    loss(rotors(1.65))
    assert float(loss.terms["invariance"]) == pytest.approx(0.1**2)


def test_a_repelling_circle_passes_r_but_not_s(circle):
    loss = TorusLoss(circle, rate=0.5)
    loss(lambda x: -rotors(-1.5)(x))
    assert loss.terms["invariance"] < 1e-20
    assert float(loss.terms["normal"]) == pytest.approx((1 + 0.5) ** 2 / 1.5**2)
    assert_close(loss.rates, torch.full_like(loss.rates, -0.5))


def test_it_does_not_depend_on_units(circle):
    unit = torch.tensor([1e-3, 50]).double()
    moved = Torus.from_function(lambda theta: unit * circle(theta) + 7, [15])
    net = network(2).double()
    expected = TorusLoss(circle)(net)
    assert_close(TorusLoss(moved)(lambda x: 10 * unit * net((x - 7) / unit)), expected)


def test_training_on_it_makes_the_torus_attract(circle):
    net, loss = network(2, 32), TorusLoss(circle, rate=0.5)
    optimizer = torch.optim.Adam([*net.parameters(), *loss.parameters()], 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for _ in range(600):
        optimizer.zero_grad()
        loss(net).backward()
        optimizer.step()
        schedule.step()
    torus = find_torus(net, circle)
    assert float(torus.frequencies) == pytest.approx(1.5, rel=1e-2)
    assert normal_frame(net, torus).exponents[0] < -0.4


def test_a_learned_torus_finds_the_fields_own():
    start = Torus.from_function(lambda theta: torch.cat([theta.cos(), theta.sin() + 0.1], 1), [1.3])
    loss = TorusLoss(start, learn_torus=True, learn_frequencies=True, ramp=100)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    for step in range(400):
        optimizer.zero_grad()
        loss(rotors(1.5)).backward()
        optimizer.step()
        if step == 10:
            assert loss.torus.modes == (2,)
    assert loss.torus.modes == (8,)
    assert float(loss.torus.frequencies) == pytest.approx(1.5, abs=5e-3)
    assert_close(loss.torus(7 * torch.rand(50, 1)).norm(dim=1), torch.ones(50), atol=0.01, rtol=0)
    assert float(start.frequencies) == 1.3


def test_the_gauge_keeps_a_learned_torus_from_shrinking_to_a_fixed_point(circle):
    spreads = []
    for weight in (0, 1):
        loss = TorusLoss(circle, learn_torus=True, normal_weight=0, gauge_weight=weight)
        optimizer = torch.optim.Adam(loss.parameters(), 2e-2)
        for _ in range(150):
            optimizer.zero_grad()
            loss(lambda x: x @ x.new_tensor([[-0.5, 1.5], [-1.5, -0.5]])).backward()
            optimizer.step()
        spreads.append(float(loss.torus.spread.norm()))
    assert spreads[0] < 0.05 < 0.9 < spreads[1]


def test_near_resonances_are_reported(clifford):
    assert TorusLoss(clifford).resonances() == {}
    near = Torus.from_function(clifford, [2, 3.001])
    assert TorusLoss(near).resonances() == pytest.approx({(3, -2): -0.002, (6, -4): -0.004})


T = 0.1 * torch.arange(4)


def recordings(circle):
    return circle.forecast(circle(torch.linspace(0, math.tau, 8)[:, None]), T)


@pytest.mark.parametrize("mode", ["plain", "accumulation", "scaler"])
def test_the_callback_adds_the_terms_gradient(circle, mode):
    x, seen = recordings(circle), []
    model, loss = Learner(T, network(2)), TorusLoss(circle)
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    options = {"accumulation": {"accumulate_grad_batches": 2}, "scaler": {"plugins": [scaler]}}
    total = model.loss(x) + 3 * loss(model.node)
    expected = parameters_to_vector(torch.autograd.grad(total, list(model.parameters())))

    def look(runner, model, optimizer):
        seen.append(parameters_to_vector(weight.grad for weight in model.parameters()))

    callback = TorusRegularizer(torus=circle, loss={"weight": 3}, project=False)
    watcher = LambdaCallback(on_before_optimizer_step=look)
    runner = trainer(callback, watcher, max_steps=1, **options.get(mode, {}))
    runner.fit(model, loader(x, 4 if mode == "accumulation" else 8))
    assert (seen[0] - expected).norm() < 2e-3 * expected.norm()


def test_a_run_with_a_learned_torus_resumes_exactly(circle, tmp_path):
    def train(steps, *callbacks, checkpoint=None):
        model = Learner(T, network(2, 32))
        callback = TorusRegularizer(torus=circle, loss={"learn_torus": True})
        runner = trainer(callback, *callbacks, max_steps=steps)
        runner.fit(model, loader(recordings(circle)), ckpt_path=checkpoint)
        return parameters_to_vector(model.parameters()), callback.torus.spread

    train(3, ModelCheckpoint(tmp_path, "three"))
    torch.load(tmp_path / "three.ckpt", weights_only=True)
    whole = train(6)
    assert_close(train(6, checkpoint=tmp_path / "three.ckpt"), whole, atol=0, rtol=0)
    assert not torch.equal(whole[1], circle.spread)
