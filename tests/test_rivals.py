"""The comparison is only as good as its systems, its scores and its rivals."""

import math
from functools import partial

import pytest
import torch
from rivals.bound import least_error
from rivals.cases import CASES
from rivals.results import Results
from rivals.scores import HORIZON, Model, leading_exponents, miss, score

from systems import STEP, future, orbits, rotors, settled, spread


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_case_is_an_attracting_torus_with_its_stated_frequencies(name):
    case = CASES[name]
    field, start = case.system.field, settled(case.system, 4, 0)
    exponents = leading_exponents(field, start, case.dim + 1, samples=4000, substeps=2)
    assert exponents[:-1].abs().max() < 1e-3
    assert exponents[-1] < -0.2

    x = orbits(field, start, 4000, 2)[..., : 2 * case.dim : 2]
    tapered = (x - x.mean(1, keepdim=True)) * torch.hann_window(4000)[:, None]
    power = torch.fft.rfft(tapered, 2**17, dim=1).abs().mean(0)
    peaks = power.argmax(0) * math.tau / (2**17 * STEP)
    assert peaks.tolist() == pytest.approx(case.system.frequencies, abs=1e-3)


def test_the_scores_of_a_field_with_known_faults():
    case = CASES["three rotors"]
    fast = rotors(*(frequency + 0.05 for frequency in case.system.frequencies))
    figures = score(case, Model.of_field(fast))
    # The last window is centred on the time 87.5, by which more than half a turn is lost.
    assert figures["drift"] == pytest.approx(0.05 * 87.5, rel=0.01)
    assert figures["one step"] == pytest.approx(0.05 * STEP, rel=0.01)
    assert figures["error"] == pytest.approx(math.sqrt(2 - 2 * math.sin(5) / 5), rel=0.01)
    assert figures["exponent"] == pytest.approx(-1, abs=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::pydmd")
@pytest.mark.parametrize("form", ["strong", "weak", "koopman"])
def test_a_classical_rival_solves_a_clean_problem_that_suits_it(form):
    pytest.importorskip("pysindy")
    pytest.importorskip("pydmd")
    from rivals import koopman, sindy

    case = CASES["coupled van der Pol"]
    t, x = (part.double() for part in case.training(0))
    if form == "koopman":
        candidates = koopman.candidates
    else:
        candidates = partial(sindy.candidates, getattr(sindy, form))
    truth = future(case.system, HORIZON)[:, :100]
    assert any(miss(model, truth) < 0.03 for _, model in candidates(t, x))


def test_the_bound_of_rotors_is_that_of_a_line_through_their_angles():
    case = CASES["three rotors"]
    t, x = case.training(0)
    slope_error = case.noise * spread(case.system) / (len(x) * (t - t.mean()).square().sum()).sqrt()
    assert least_error(case, 0) == pytest.approx(float(slope_error) * 100 / 3**0.5, rel=0.01)


def test_results_resume_and_forget(tmp_path):
    path = tmp_path / "results.jsonl"
    for method in ("ours", "theirs"):
        Results(path).obtain("rotors", method, 0, lambda: {"error": math.inf})
    Results(path).forget(lambda method: method == "ours")
    again = partial(Results(path).obtain, "rotors", seed=0, run=lambda: {"error": 1})
    assert (again("ours"), again("theirs")) == ({"error": 1}, {"error": math.inf})
