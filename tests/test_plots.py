import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from torchdyn_torus import Torus, plots


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_the_error_plot_is_in_spreads(ax):
    x = 5 * torch.randn(600, 2)
    plots.forecast_errors(torch.arange(600.0), x, {"off": x + 0.25 * x.std(0, correction=0)}, ax)
    assert ax.lines[-1].get_ydata() == pytest.approx(0.25, rel=1e-4)


def test_a_band_widens_the_limits_that_sparse_truth_has_set(ax):
    t = torch.arange(3.0)
    plots.band(t, t - 5, t + 5, ax=plots.forecasts(t, [0, 0.1, np.nan], {}, ax))
    assert ax.get_ylim() == (-5, 7)


def test_the_mesh_lies_on_the_torus(clifford):
    ax = plots.torus(clifford, torch.zeros(5, 4))
    for line in ax.lines[:-1]:
        assert np.hypot(*line.get_data_3d()[:2]) == pytest.approx(1)


def test_phase_drift_is_the_frequency_error_times_the_time(circle, ax):
    t = torch.arange(200.0).double()
    plots.phase_drift(circle, t, circle(1.6 * t[:, None] + 2), ax)
    assert ax.lines[0].get_ydata() == pytest.approx(0.1 * t.numpy(), abs=1e-6)


def test_the_spectrum_puts_each_mode_at_its_frequency(ax):
    torus = Torus.from_function(lambda a: a[:, :1].cos() + (a[:, :1] - a[:, 1:]).sin(), [1, 3.5])
    assert plots.spectrum(torus, ax).lines[0].get_xydata() == pytest.approx(
        np.array([[1, 1], [2.5, 1]])
    )
