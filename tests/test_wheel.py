"""The wheel that `./run wheel` has built, installed and used outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.wheel

ROOT = Path(__file__).parents[1]
UNRELATED = """
import sys
from importlib.metadata import entry_points
import lightning, pytorch_lightning

def supplied():
    trainers = [host.Trainer(barebones=True) for host in (lightning, pytorch_lightning)]
    return [type(callback).__name__ for trainer in trainers for callback in trainer.callbacks]

assert supplied() == []
ours = sorted(name for name in sys.modules if name.startswith("torchdyn_torus"))
assert ours == ["torchdyn_torus", "torchdyn_torus.plugins", "torchdyn_torus.plugins.entry"], ours
from torchdyn_torus import WFB
assert supplied() == ["LaplacianCorrection"] * 2
print(sys.modules["torchdyn_torus"].__file__)
print(*(point.dist.locate_file("") for point in entry_points(name="torchdyn_torus")))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the wheel alone. Its dependencies are this environment's."""
    (wheel,), site = (ROOT / "dist").glob("*.whl"), tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    return site


def run(site, folder, *command):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def test_it_ships_every_module_and_the_typing_marker(site):
    def files(root):
        paths = (root / "torchdyn_torus").rglob("*")
        return {path.relative_to(root) for path in paths if path.suffix in (".py", ".typed")}

    assert files(site) == files(ROOT)
    assert (site / "torchdyn_torus" / "py.typed").is_file()


def test_the_entry_points_act_only_once_the_layer_is_imported(site, tmp_path):
    printed = run(site, tmp_path, sys.executable, "-c", UNRELATED)
    assert [path.startswith(str(site)) for path in printed.split()] == [True] * 3


def test_the_command_runs_the_demo(site, tmp_path):
    printed = run(site, tmp_path, site / "bin" / "torchdyn-torus", "demo", "--steps", "10")
    assert "2-torus" in printed
    assert list((tmp_path / "torus-demo").glob("*.png"))
