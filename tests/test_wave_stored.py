"""Weights that version 0.3.0 saved still load, and give what they gave there."""

import math

import pytest
import torch

from torchdyn_torus import WFB, WaveRegression, WaveScan

T = torch.arange(9.0).square() / 10
X = torch.stack([T.sin(), T.cos()], 1)
BANK = {"bank.shift": (3,), "bank.start": (3,), "bank.spacing": ()}
WAVES = ["amplitude_x", "amplitude_t", "wavenumber", "frequency", "phase_x", "phase_t"]
STATE = ["state.0.bias", "state.1.weight", "state.1.bias"]
ROUNDS = ["log_prior", "sharpness", "persistence", "log_focus"]


@pytest.mark.parametrize(
    ("layer", "shapes", "inputs", "expected"),
    [
        (
            WFB(2, 3),
            dict.fromkeys(WAVES + STATE, (3,)) | {"state.0.weight": (3, 2)},
            (X, T),
            [-0.812868, -0.03017],
        ),
        (
            WaveScan(2, 3, max_frequency=1),
            BANK | {"log_decay": (3,), "weight": (2, 3, 6)},
            (X, T),
            [3.903158, 2.089908],
        ),
        (
            WaveRegression(3, max_frequency=1),
            BANK | dict.fromkeys(ROUNDS, (3,)) | {"log_noise": (4,)},
            (X, T, T + 1),
            [0.200423, 0.91162],
        ),
    ],
    ids=["WFB", "WaveScan", "WaveRegression"],
)
def test_released_weights_give_the_released_outputs(layer, shapes, inputs, expected):
    layer.load_state_dict(
        {
            name: (torch.arange(math.prod(shape)) + len(name)).sin().abs().view(shape)
            for name, shape in shapes.items()
        }
    )
    assert layer(*inputs)[-1, :2].tolist() == pytest.approx(expected, abs=1e-5)
