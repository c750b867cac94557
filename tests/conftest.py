import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings
from matplotlib import pyplot

from torchdyn_torus import Torus

import training

matplotlib.use("Agg")
torch.set_num_threads(1)
logging.disable(logging.INFO)
settings.register_profile("quick", derandomize=True, max_examples=8, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="where Trainers run: cpu, cuda, mps or stand-in"
    )


def pytest_configure(config):
    training.DEFAULTS["accelerator"] = config.getoption("--device")
    if config.getoption("--device") == "stand-in":
        import stand_in  # Importing it registers the device with torch, for the whole process.

        training.placement = stand_in.placement


@pytest.fixture(scope="session")
def device(pytestconfig):
    """The accelerator of `--device`."""
    if (name := pytestconfig.getoption("--device")) == "cpu":
        pytest.skip("pass --device stand-in, or a real accelerator")
    return torch.device(name.replace("-", ""), 0)


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def circle():
    return Torus.from_function(lambda theta: torch.cat([theta.cos(), theta.sin()], 1), [1.5])


@pytest.fixture(scope="session")
def clifford():
    """The invariant torus of `systems.rotors(1, √2)`."""
    return Torus.from_function(
        lambda theta: torch.stack([theta.cos(), theta.sin()], -1).flatten(1), [1, math.sqrt(2)]
    )


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings, which are not part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("TORCHDYN_TORUS_DATA", default))
    if not folder.is_dir():
        pytest.skip("set TORCHDYN_TORUS_DATA to the folder of real recordings")
    return folder


@pytest.fixture
def two_processes(tmp_path):
    """Runs a script that has `trainer`, and its options for two processes as `DDP`."""

    def run(code):
        script = tmp_path / "run.py"
        script.write_text(
            "import os\nfrom training import trainer\n"
            "DDP = dict(strategy='ddp', devices=2, use_distributed_sampler=False)\n" + code
        )
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, script], check=True, env=environment, timeout=300)

    return run
