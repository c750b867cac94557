"""Recordings that start off their torus, or lie on several."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from torchdyn_torus import NoTorusWarning, TorusRegularizer, find_torus, normal_frame
from torchdyn_torus.fields import Field, linearised
from torchdyn_torus.models.kernel_field import KernelField

from cycle import fit, same
from systems import STEP, SYSTEMS, duffing, forecast_error, orbits, record, two_rings
from training import Learner, loader, network

VAN_DER_POL = SYSTEMS["van der Pol"]
EXPONENT = -1.05937699


def trained(t, x, regularizer, *others, **options):
    model = Learner(t, network(x.shape[-1]))
    return fit(model, regularizer, *others, data=loader(x), **{"max_steps": 2, **options})


def error(field, truth):
    guess = orbits(field, truth[:, 0], truth.shape[1], 1)
    return float((guess - truth).square().mean().sqrt())


def test_transients_give_the_rate_and_the_way_to_the_torus():
    t, x = record(VAN_DER_POL, samples=41, kick=0.2)
    regularizer = TorusRegularizer(t, x)
    net = trained(t, x, regularizer).net
    assert regularizer.projection.imposed_rate is None
    assert regularizer.projection.measured_rate == pytest.approx(-EXPONENT, rel=0.05)
    exponents = normal_frame(net, find_torus(net, regularizer.torus)).exponents
    assert float(exponents) == pytest.approx(EXPONENT, rel=0.05)
    assert forecast_error(VAN_DER_POL, net) < 0.05
    assert error(net, record(VAN_DER_POL, 32, 41, noise=0, kick=0.2, seed=1)[1]) < 0.02


def test_the_rate_needs_no_even_times_whole_states_or_units_of_size_1():
    t, x = record(VAN_DER_POL, samples=81, kick=0.2)
    x[torch.rand(x.shape) < 0.3] = math.nan
    x[::7, 40] = 9.0
    callback = TorusRegularizer(1e3 * t.double() + 1e9, x * torch.tensor([1e-3, 50]) + 7)
    assert 1e3 * float(callback.torus.frequencies) == pytest.approx(*VAN_DER_POL.frequencies, 1e-3)


def test_given_frequencies_are_held_exactly_under_a_law():
    t, x = record(VAN_DER_POL, samples=41, kick=0.2)
    regularizer = TorusRegularizer(t, x, frequencies=VAN_DER_POL.frequencies)
    assert regularizer.fit is None
    assert tuple(regularizer.torus.frequencies.tolist()) == VAN_DER_POL.frequencies


def test_a_few_long_recordings_give_the_rate_too():
    t, x = record(VAN_DER_POL, count=6, samples=500, kick=0.5)
    regularizer = TorusRegularizer(t, x)
    net = trained(t[:5], x[:, :5], regularizer).net
    assert regularizer.projection.measured_rate == pytest.approx(-EXPONENT, rel=0.1)
    assert forecast_error(VAN_DER_POL, net) < 0.02


def test_a_run_that_collected_transients_resumes(tmp_path):
    t, x = record(VAN_DER_POL, kick=0.2)
    trained(t, x, TorusRegularizer(), ModelCheckpoint(tmp_path, "{step}"), max_steps=1)
    torch.load(tmp_path / "step=1.ckpt", weights_only=True)
    resumed = trained(t, x, TorusRegularizer(), checkpoint=tmp_path / "step=1.ckpt")
    assert same(resumed, trained(t, x, TorusRegularizer()))


def test_recordings_that_never_come_near_the_torus_change_nothing():
    t = STEP * torch.arange(21)
    x = orbits(VAN_DER_POL.field, 0.1 * torch.randn(64, 2), 21) + 0.002 * torch.randn(64, 21, 2)
    with pytest.warns(NoTorusWarning):
        model = trained(t, x, TorusRegularizer(t, x))
    assert same(model, fit(Learner(t, network(2)), data=loader(x), max_steps=2))


def on_rings(counts, samples):
    radii = torch.tensor([1.0, 2.0]).repeat_interleave(torch.tensor(counts))
    start = radii[:, None] * torch.nn.functional.normalize(torch.randn(len(radii), 2))
    return orbits(two_rings, start, samples)


@pytest.mark.parametrize("counts", [(32, 32), (52, 12)])
def test_each_of_two_attractors_holds_phase(counts):
    t, x = STEP * torch.arange(31), on_rings(counts, 31)
    regularizer = TorusRegularizer(t, x + 0.01 * torch.randn_like(x))
    frequencies = sorted(float(torus.frequencies) for torus in regularizer.tori)
    assert frequencies == pytest.approx([1.3, 2], rel=2e-3)
    assert error(trained(t, x, regularizer).net, on_rings((4, 4), 500)) < 0.05


def test_an_attractor_that_is_too_rare_to_fit_is_left_as_trained():
    t, x = STEP * torch.arange(11), on_rings((60, 3), 11)
    regularizer = TorusRegularizer(t, x + 0.01 * torch.randn_like(x))
    net = trained(t, x, regularizer, max_steps=60).net
    plain = fit(Learner(t, network(2)), data=loader(x), max_steps=60).net
    assert len(regularizer.tori) == 1
    assert error(net, on_rings((4, 0), 300)) < 0.1
    assert error(net, x[60:]) < 1.1 * error(plain, x[60:])


def test_a_few_orbits_of_a_family_are_not_taken_for_attractors():
    x = orbits(duffing(0), torch.tensor([[0.4, 0], [0.8, 0], [1.2, 0], [1.6, 0]]), 200)
    assert TorusRegularizer(STEP * torch.arange(200), x + 0.01 * torch.randn_like(x)).tori == []


def test_a_laws_slopes_are_its_jacobian():
    centers, coefficients, x = torch.randn(3, 10, 3, dtype=torch.float64)
    law = KernelField(torch.zeros(3), torch.ones(3), centers, 1.5, coefficients, None)
    assert_close(law.slopes(x), linearised(Field(law), x)[1])
