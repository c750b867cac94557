import math

import numpy as np
import pytest

from torchdyn_torus.cli.table import read_table

CLEAN = "t,x,y\n0,1.5,-2\n0.5,2.25,\n1,3,4e-1\n"


@pytest.fixture
def read(tmp_path):
    def read(text, time=None, columns=None, sigma=None, date_format=None, encoding="utf-8"):
        (tmp_path / "table").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "table", time, columns, sigma, date_format)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "Run 7 of 2024\n\n# a note\n" + CLEAN + "\n,,\n# the end\n",
        "# t    x     y\n  0    1.5   -2\n  0.5  2.25  NaN\n  1    3     .4\n",
        '"t","x","y"\n"1","3","0.4"\n"0.5","2.25","NA"\n"0","1.5","-2"\n',
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("y\n", "y\ns,m,m\n").replace("-2", "−2"),
        "x,t,y\n1.5,0,-2\n2.25,0.5,\n3,1,0.4\n",
    ],
    ids=[
        "clean",
        "Windows",
        "spaced",
        "tabs",
        "German",
        "titled",
        "aligned",
        "quoted",
        "trailing",
        "units",
        "time second",
    ],
)
def test_tables_as_people_save_them(read, text):
    table = read(text)
    assert (table.time_name, table.names, table.times.tolist()) == ("t", ["x", "y"], [0, 0.5, 1])
    np.testing.assert_array_equal(table.states, [[1.5, -2], [2.25, math.nan], [3, 0.4]])


def test_columns_are_chosen_by_name_in_any_case_or_by_number(read):
    table = read("mag,Day,err\n5,1,0.1\n6,2,0.2\n", time="day", sigma="3")
    assert (table.names, table.times.tolist()) == (["mag"], [1, 2])
    assert table.errors.tolist() == [[0.1], [0.2]]


def test_an_error_column_after_each_state_is_taken_as_its_errors_aloud(read):
    table = read("t,x,x_err,y,Sigma_y\n1,5,0.1,6,0.2\n")
    assert (table.states.tolist(), table.errors.tolist()) == ([[5, 6]], [[0.1, 0.2]])
    assert str(table) == "Time: t. State: x, y. Errors: x_err, Sigma_y."


@pytest.mark.parametrize(
    "text",
    [
        "201801311800 1\n201802010000 2\n",
        "2018-01-31 18:00,1\n2018-02-01 00:00,2\n",
        "31.01.2018 18:00;1\n01.02.2018 00:00;2\n",
        "1/31/2018 18:00,1\n2/1/2018 00:00,2\n",
        "31 Jan 2018 18:00,1\n01 Feb 2018 00:00,2\n",
    ],
)
def test_dates_become_days(read, text):
    table = read(text)
    assert (table.times.tolist(), table.time_name) == ([0, 0.25], "days since 2018-01-31 18:00")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no row of numbers"),
        ("t x sig\n1 2 3\n", {}, "--sigma"),
        ("t x y err\n1 2 3 4\n", {}, "--sigma"),
        ("t x error\n1 2 -3\n", {}, "--sigma"),
        (CLEAN + "2,oops,1\n", {}, "Line 5 has 'oops'"),
        ("t,x\n1,oops\n2,3\n", {}, "Line 2 has 'oops'"),
        (CLEAN + "#DIV/0!,1,1\n", {}, "Line 5 has '#DIV"),
        (CLEAN + "2,inf,1\n", {}, "Line 5 has 'inf'"),
        (CLEAN + "2,1,1,1\n", {}, "Line 5 of"),
        (CLEAN + ",1,1\n", {}, "Line 5 has values but no time"),
        ("1 2 3\n2 4\n", {}, "Line 2 has too few"),
        ("1\t1,234\n2\t5,678\n", {}, "thousands"),
        ("01/02/2024,1\n02/02/2024,2\n", {}, "--date-format '%d/%m/%Y'"),
        ("2024-01-31,1\nTotal,2\n", {}, "Line 2 has the time"),
        ("time (d) mag err\n1 2 3\n", {}, "speaks of errors"),
        (CLEAN, {"columns": "z"}, "does not name"),
        (CLEAN, {"encoding": "utf-16"}, "UTF-8"),
    ],
)
def test_doubtful_tables_name_the_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.parametrize(("pattern", "days"), [("%d/%m/%Y", 1), ("%m/%d/%Y", 31)])
def test_a_format_settles_ambiguous_dates(read, pattern, days):
    assert read("01/02/2024,1\n02/02/2024,2\n", date_format=pattern).times.tolist() == [0, days]


def test_the_real_tables_load(data):
    assert read_table(data / "lhc_beam.csv", None, None, None).states.shape == (4000, 4)
    assert read_table(data / "cepheid.txt", None, None, None).states.shape == (648, 1)
    tide = read_table(data / "tide.noos", None, None, None)
    assert np.median(np.diff(tide.times)) == pytest.approx(10 / 1440)
