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

from torchdyn_torus.cli.app import app
from torchdyn_torus.cli.learner import PLAIN, REGULARISED, Learner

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


def test_the_model_loads_as_the_manual_says(results, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "command.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(results)
    exec(code, names := {})
    saved, forecast = names["saved"], names["forecast"][:, 0].detach().numpy()
    expected = truth(saved["time"] + saved["step"] * np.arange(len(forecast)))
    assert np.abs((forecast - expected) / [300, 1e-3]).max() < 0.03


def test_results_are_not_overwritten(table, results):
    before = (results / "model.pt").read_bytes()
    outcome = command("fit", table, "--output", results)
    assert (outcome.exit_code, (results / "model.pt").read_bytes()) == (1, before)
    assert "--force" in outcome.stderr


@pytest.mark.parametrize(
    ("words", "message"), [(["--columns", "2"], "Add channels"), (["--time", "3"], "Line")]
)
def test_a_failure_is_one_line_and_writes_nothing(table, tmp_path, words, message):
    outcome = command("fit", table, "--output", tmp_path / "out", *words)
    (line,) = outcome.stderr.splitlines()
    assert outcome.exit_code == 1
    assert message in line
    assert not list(tmp_path.iterdir())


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
