"""The layouts that `fit_torus` takes, and its errors for those that it does not."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from torchdyn_torus import fit_torus

T = 0.2 * np.arange(120)
X = np.stack([np.cos(T), np.sin(T)], 1) + 0.01 * np.random.default_rng(0).normal(size=(120, 2))
DATES = pd.Timestamp("2024-03-20") + pd.to_timedelta(288 * np.arange(120), "min")
SHUFFLED = np.random.default_rng(1).permutation(120)


@pytest.mark.parametrize(
    ("t", "x"),
    [
        (pd.Series(T), pd.DataFrame(X)),
        (torch.tensor(T), torch.tensor(X, requires_grad=True)),
        (list(T), X),
        (pd.Series(T, dtype="Float64"), pd.DataFrame(X, dtype="Float64")),
        (T[::-1], X[::-1]),
        (T[SHUFFLED], X[SHUFFLED]),
        (np.tile(T, 2), np.tile(X, (2, 1))),
        (np.append(T, [math.nan, 99]), np.vstack([X, [5, 5], [math.nan, math.nan]])),
        (np.append(T, 99), np.ma.masked_equal(np.vstack([X, [7, 7]]), 7)),
    ],
    ids=[
        "pandas",
        "torch",
        "list",
        "nullable",
        "descending",
        "shuffled",
        "repeated",
        "NaN",
        "masked",
    ],
)
def test_the_same_samples_give_the_same_fit(t, x):
    assert_close(fit_torus(t, x).predict(T), fit_torus(T, X).predict(T))


@pytest.mark.parametrize(
    "t",
    [
        DATES,
        DATES.tz_localize("UTC").tz_convert("Europe/Berlin"),
        pd.Series(DATES.tz_localize("UTC")),
        DATES.to_numpy().astype("datetime64[m]"),
        list(DATES.to_pydatetime()),
        DATES.to_period("min"),
        DATES - DATES[0],
        (DATES - DATES[0]).to_numpy(),
    ],
    ids=["index", "summer time", "series", "NumPy", "Python", "periods", "durations", "timedelta"],
)
def test_dates_and_durations_are_counted_in_days(t):
    fit, plain = fit_torus(t[:100], pd.DataFrame(X[:100])), fit_torus(T[:100], X[:100])
    assert (fit.time_unit, plain.time_unit) == ("day", None)
    assert "radians per day" in repr(fit)
    assert_close(fit.torus.frequencies, plain.torus.frequencies)
    assert_close(fit.predict(t[100:], band=0.9), plain.predict(T[100:], band=0.9))


def test_recordings_with_dates_keep_their_own_clocks():
    t = np.stack([DATES[60:], DATES[:60]])
    t[0, 5] = np.datetime64("NaT")
    fit = fit_torus(t, np.stack([X[60:], X[:60]]))
    assert (fit.time_origin, fit.start_times.tolist()) == (DATES[0], [12, 0])
    assert_close(fit.predict(DATES[90])[:, 0], torch.tensor(X[[90, 90]]), atol=0.05, rtol=0)


def test_a_fit_to_numbers_takes_no_dates():
    with pytest.raises(ValueError, match="times are numbers"):
        fit_torus(T, X).predict(DATES)


def test_integers_are_numbers():
    fit = fit_torus(10**15 + np.arange(120), (1000 * X).astype(np.int16))
    assert float(fit.torus.frequencies) == pytest.approx(0.2, rel=1e-3)


@pytest.mark.parametrize("x", [X[:, 0], X, X[None], np.stack([X, -X])])
def test_predictions_are_laid_out_like_x(x):
    assert_close(fit_torus(T, x).predict(T), torch.tensor(x), atol=0.05, rtol=0)


def test_an_empty_recording_has_no_phase():
    fit = fit_torus(T, [X, np.full_like(X, math.nan)])
    assert fit.phases.isnan().tolist() == [[False], [True]]
    assert [part.shape for part in fit.predict([T[:3], T[:5]])] == [(3, 2), (5, 2)]


def test_the_fit_uses_no_global_random_state():
    state = torch.get_rng_state()
    fit_torus(T, X)
    assert torch.equal(state, torch.get_rng_state())


def test_repr_shows_periods_with_errors():
    assert "period 6.28" in repr(fit_torus(T, X)).splitlines()[1]


@pytest.mark.parametrize(
    ("t", "x", "options", "message"),
    [
        (T[:21], np.ones((21, 64, 4)), {}, r"x\.transpose\(0, 1\)"),
        (T, X.T, {}, r"x\.T"),
        (T[:50], X, {}, "50 times"),
        (T, np.ones((2, 2, 120, 2)), {}, "Expected"),
        ([T, T], [X, X[:, :1]], {}, "differ in channels"),
        ([T], [X, X], {}, "2 recordings"),
        (T, np.where(X > 1, math.inf, X), {}, "infinity"),
        (T, X * [1, math.nan], {}, r"Channels \[1\]"),
        (T, X + 1j, {}, "real numbers"),
        (DATES.astype(str), X, {}, "to_datetime"),
        (T, pd.DataFrame({"when": DATES, "x": X[:, 0]}), {}, "real numbers"),
        ([DATES, DATES.tz_localize("UTC")], [X, -X], {}, "one kind"),
        ((T + 1e7).astype(np.float32), X, {}, "float64"),
        (T[:10], X[:10], {}, "at least 24"),
        (0 * T, X, {}, "different times"),
        (T, np.full(120, 0.1), {}, "constant"),
        (T, X, {"sigma": np.ones(120)}, r"sigma\[\.\.\., None\]"),
        (T, X, {"sigma": 0}, "positive"),
        (T, X, {"dim": 4}, "1 to 3"),
        (T, X, {"dim": 2, "frequencies": [1]}, "Leave dim out"),
    ],
)
def test_bad_input_names_its_cause(t, x, options, message):
    with pytest.raises(ValueError, match=message):
        fit_torus(t, x, **options)
