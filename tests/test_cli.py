import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from torch.testing import assert_close
from typer.testing import CliRunner

from torchdyn_torus import fit_torus
from torchdyn_torus.cli.app import app
from torchdyn_torus.cli.learner import PLAIN, REGULARISED, Learner
from torchdyn_torus.cli.state import State
from torchdyn_torus.cli.windows import Plan

OMEGA = 0.02


def truth(t):
    """An ellipse, in units far from 1."""
    return np.stack([5e4 + 300 * np.cos(OMEGA * t), 1e-3 * np.sin(OMEGA * t + 0.5)], 1)


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(1e6, 1e6 + 2e4, 900))
    x = truth(t) + rng.normal(size=(900, 2)) * [3, 1e-5]
    x[rng.uniform(size=x.shape) < 0.03] = math.nan
    path = tmp_path_factory.mktemp("cli") / "ring.csv"
    np.savetxt(
        path, np.column_stack([t, x]), delimiter=",", header=r"s,$\bad{$,[red]b", comments=""
    )
    return path


@pytest.fixture(scope="module")
def results(table):
    folder = table.parent / "ring-torus"
    outcome = command("fit", table, "--output", folder, "--steps", 30)
    assert outcome.exit_code == 0, outcome.output
    assert "[red]b" in outcome.output
    return folder


def test_fit_reports_the_frequency_and_the_gain(results):
    report = json.loads((results / "report.json").read_text())
    assert report["frequencies"] == pytest.approx([OMEGA], abs=4 * report["frequency_errors"][0])
    assert report["held_out_rows"] == 270
    assert report["errors"][REGULARISED] < min(0.03, report["errors"][PLAIN] / 10)
    assert imread(results / "forecast.png").std() > 0
    assert len(list(results.iterdir())) == 3


def as_the_manual_says(folder, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "command.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names["saved"], names["times"].numpy(), names["forecast"].detach().numpy()


def test_the_model_forecasts_from_the_end_of_the_table(table, results, monkeypatch):
    saved, times, forecast = as_the_manual_says(results, monkeypatch)
    assert times[0] == np.loadtxt(table, delimiter=",", skiprows=1)[-1, 0]
    assert np.abs((forecast - truth(times)) / [300, 1e-3]).max() < 0.03
    assert (
        np.abs((saved["state"].numpy() - truth(np.array([saved["time"]]))) / [300, 1e-3]).max()
        < 0.01
    )


def test_one_column_gets_hidden_coordinates(table, tmp_path, monkeypatch):
    outcome = command("fit", table, "--columns", 2, "--output", tmp_path, "--steps", 30)
    assert outcome.exit_code == 0, outcome.output
    report = json.loads((tmp_path / "report.json").read_text())
    assert (len(report["columns"]), report["hidden"]) == (1, ["cos θ1", "sin θ1"])
    assert report["column_errors"][REGULARISED] == pytest.approx([3], rel=0.5)  # the noise
    _, times, forecast = as_the_manual_says(tmp_path, monkeypatch)
    assert np.abs(forecast - truth(times)[:, :1]).max() < 0.03 * 300


def test_the_last_state_rests_on_the_held_out_rows_too():
    t = 0.1 * torch.arange(3000).double()
    x = t.cos()[:, None] + 0.2 * torch.randn(3000, 1)
    state = State.of(fit_torus(t[:200], x[:200]))
    expected = torch.stack([t[-1].cos(), t[-1].sin()])
    carried, refitted = (
        (guess[0, 1:] - expected).norm()
        for guess in (state.at(t[-1:]), state.last(t, x, torch.ones_like(x)))
    )
    assert refitted < 0.06 < carried


def test_results_are_not_overwritten(table, results):
    before = (results / "model.pt").read_bytes()
    outcome = command("fit", table, "--output", results)
    assert (outcome.exit_code, (results / "model.pt").read_bytes()) == (1, before)
    assert "--force" in outcome.stderr


@pytest.mark.parametrize(
    ("words", "message"), [(["--dim", "3"], "No torus"), (["--time", "3"], "Line")]
)
def test_a_failure_is_one_line_and_writes_nothing(table, tmp_path, words, message):
    outcome = command("fit", table, "--output", tmp_path / "out", *words)
    (line,) = outcome.stderr.splitlines()
    assert outcome.exit_code == 1
    assert message in line
    assert not list(tmp_path.iterdir())


def test_rows_too_far_apart_to_train_on_are_refused(circle):
    with pytest.raises(ValueError, match="solver steps apart"):
        Plan.suited_to(circle, 100 * torch.arange(50.0))


def test_the_learner_reads_between_solver_steps():
    model = Learner(2, 0.1, 1)
    model.net = model.node.vf.vf.net = torch.nn.Linear(2, 2, bias=False)
    model.net.weight.data = torch.tensor([[0.0, -1], [1, 0]])
    times = 20 * torch.rand(1, 50)
    expected = torch.stack([times.cos(), times.sin()], -1)
    assert_close(model(torch.tensor([[1.0, 0]]), times), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_demo_shows_the_gain(tmp_path):
    outcome = command("demo", "--output", tmp_path)
    plain, ours = map(float, re.findall(r"the callback +(\d+\.\d+)", outcome.output))
    assert ours < min(0.1, plain / 10)
    assert (tmp_path / "forecast.png").exists()


@pytest.mark.slow
def test_the_lhc_beam(data, tmp_path):
    assert command("fit", data / "lhc_beam.csv", "--output", tmp_path).exit_code == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert [1 / p for p in report["periods"]] == pytest.approx([0.269988, 0.321986], abs=1e-6)
    assert report["errors"][REGULARISED] < 0.15


@pytest.mark.slow
def test_the_cepheid(data, tmp_path):
    assert command("fit", data / "cepheid.txt", "--output", tmp_path).exit_code == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["all_rows"]["periods"] == pytest.approx([3.8928031, 2.7963769], rel=1e-5)
    assert report["column_errors"][REGULARISED][0] < 0.015
