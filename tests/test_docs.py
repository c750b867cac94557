"""The code in the README and the manual runs, and the tests that they name exist."""

import re
from pathlib import Path
from types import SimpleNamespace

import lightning
import pandas
import pytest
import torch
from typer.testing import CliRunner

import torchdyn_torus
from torchdyn_torus.cli.app import app

from cycle import CIRCLE, T, X, learner
from systems import rotors
from training import loader, network, trainer

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (code := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}
SIGNS = torch.tensor([1, -1])


def what_a_reader_has():
    days = torch.arange(200.0)
    series = CIRCLE(days[:, None] / 7) + 0.01 * torch.randn(200, 2)
    dates = pandas.date_range("2029-01-01", periods=200)
    return {
        **{name: getattr(torchdyn_torus, name) for name in torchdyn_torus.__all__},
        **vars(lightning.pytorch.callbacks),
        **{"torch": torch, "pandas": pandas, "learner": learner(), "loader": loader(X)},
        **{"t": T.expand(len(X), -1), "x": X, "y": X, "x0": X[:, 0], "later": T + 5, "query": T},
        **{"dt": 0.1, "mask": None, "net": network(2), "torus": CIRCLE, "data_loss": 0},
        **{"field": rotors(1.0), "start": X[0, 0], "model": SimpleNamespace(encode=print)},
        "train_one_epoch": lambda net: net[0].bias.data.add_(0.01),
        "training_loss": lambda net: (net(X[:, 0]) - 2 * X[:, 0].flip(1) * SIGNS).square().mean(),
        "frame": pandas.DataFrame(series.numpy(), dates, ["a", "b"]),
        "Trainer": lambda callbacks: trainer(*callbacks, max_steps=2),
    }


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_a_reader_has()
    if "model.pt" in "".join(PAGES[page]):
        names["frame"].to_csv("table.csv")
        result = CliRunner().invoke(app, ["fit", "table.csv", "--steps", "2", "--output", "."])
        assert result.exit_code == 0
    for block in PAGES[page]:
        exec(block, names)


def test_each_case_of_the_compatibility_table_has_its_test():
    rows = re.findall(
        r"^\| [^*].* \| (.*) \|$", (ROOT / "docs/compatibility.md").read_text("utf-8"), re.M
    )
    assert len(rows) > 40
    for cell in rows[1:]:
        file, name = cell.strip("`").split(": ")
        assert f"def test_{name}(" in (ROOT / f"tests/test_{file}.py").read_text("utf-8")
