"""From one state, `find_torus` returns what the orbit settles on, and finds it cheaply."""

import pytest
import torch

from torchdyn_torus import NoTorusError, find_torus, normal_frame
from torchdyn_torus.stability import guess

from systems import COUPLED, NO_TORUS, duffing, rotors, settled, van_der_pol


def rossler(c):
    """A cycle whose period doubles at c = 2.83 and 3.84, with chaos from 4.2."""

    def field(x):
        a, b, z = x.T
        return torch.stack([-b - z, a + 0.2 * b, 0.2 + z * (a - c)], 1)

    return field


def driven(frequency, strength):
    """A van der Pol oscillator, pushed by a rotor."""

    def field(x):
        push = strength * x[:, 2:3] * x.new_tensor([0, 1])
        return torch.cat([van_der_pol(1)(x[:, :2]) + push, rotors(frequency)(x[:, 2:])], 1)

    return field


@pytest.mark.parametrize(
    ("field", "start", "dim", "most"),
    [
        (van_der_pol(1), [1.0, 0], 1, 1000),
        (van_der_pol(3), [1.0, 0], 1, 2000),
        (COUPLED.field, [1.0, 0, 1, 0], 2, 4000),
        (rotors(1, 1.73, 3.14), [0.7] * 6, 3, 4000),
    ],
)
def test_a_plain_orbit_needs_few_evaluations_and_no_fit(field, start, dim, most, monkeypatch):
    monkeypatch.delattr(guess, "fit_torus")
    calls = []
    torus = find_torus(lambda x: calls.append(1) or field(x), torch.tensor(start))
    assert torus.dim == dim
    assert len(calls) < most


@pytest.mark.parametrize(
    ("field", "frequencies"),
    [(rotors(1, 1.02), [1, 1.02]), (rotors(1, 1.503), [1, 1.503]), (driven(2.85, 2), [0.95])],
    ids=["beats", "near resonance", "locked"],
)
def test_resonance(field, frequencies):
    torus = find_torus(field, torch.tensor([1.0, 0, 1, 0]))
    assert torus.frequencies.tolist() == pytest.approx(frequencies, abs=1e-7)


@pytest.mark.parametrize(("c", "laps"), [(2.8, 1), (2.9, 2), (4.0, 4)])
def test_a_cascade_of_doublings_gives_the_cycle_that_attracts(c, laps):
    torus = find_torus(rossler(c), torch.tensor([3.1, 0.05, 0.01]))
    assert float(torus.periods) == pytest.approx(5.78 * laps, rel=0.01)
    assert normal_frame(rossler(c), torus).attracting


@pytest.mark.parametrize("seed", range(3))
def test_chaos_gives_none_of_its_unstable_cycles(seed):
    chaos = NO_TORUS["chaos"]
    with pytest.raises(NoTorusError):
        find_torus(chaos.field, settled(chaos, 3, 0)[seed])


def test_a_rough_field_keeps_its_cycle():
    def field(x):
        return torch.stack([x[:, 1], (1 - x[:, 0].abs()) * x[:, 1] - x[:, 0].relu() - x[:, 0]], 1)

    assert normal_frame(field, find_torus(field, torch.tensor([1.0, 0]))).attracting


def test_a_slow_decay_is_no_cycle():
    with pytest.raises(NoTorusError):
        find_torus(duffing(0.004), torch.tensor([1.0, 0]))


def test_an_orbit_in_an_invariant_plane_settles_on_a_saddle():
    def field(x):
        return torch.cat([rotors(1.5)(x[:, :2]), 0.3 * x[:, 2:]], 1)

    frame = normal_frame(field, find_torus(field, torch.tensor([0.5, 0, 0])))
    assert frame.exponents.tolist() == pytest.approx([0.3, -1])
