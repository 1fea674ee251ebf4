"""Cells that mean something other than the number or the text that they look like."""

import datetime
import os
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pytest

import jitnet as jn
from jitnet.data.tables import files
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.conventions import Conventions
from jitnet.data.tables.durations import parse_duration
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.reading import as_indices
from jitnet.runs.config.schema import Config
from jitnet.runs.predict.examples import table_examples
from jitnet.runs.recipe import Target
from jitnet.runs.tables.columns import read_target
from tests.data.support import as_read, categories, fitted, saved

Y = np.arange(24) / 7
LONG = [2**53, 2**53 + 1, 2**62 + 1, 2**62 + 2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.csv"


def parquet(path, query):
    duckdb.connect().sql(query).write_parquet(str(path := path.with_suffix(".parquet")))
    return path


@pytest.mark.parametrize("written", ["2021-03-{}", "{} Mar 2021"])
def test_training_dates_that_show_no_order_settle_none(written, path):
    _, inputs = fitted(saved(path, day=[written.format(day) for day in range(1, 25)], y=Y))
    with pytest.raises(jn.DataError, match="--date-order"):
        as_read(inputs, {"day": ["03/04/2021"]})
    assert as_read(inputs, {"day": ["03/04/2021"]}, date_order="mdy")[0] == as_read(inputs, {"day": ["2021-03-04"]})[0]
    _, inputs = fitted(saved(path, day=[f"03/{day}/2021" for day in range(1, 25)], y=Y))
    assert as_read(inputs, {"day": ["03/04/2021"]})[0] == as_read(inputs, {"day": ["2021-03-04"]})[0]


def test_the_pieces_of_a_file_have_one_date_order(path, monkeypatch):
    _, inputs = fitted(saved(path, day=[f"{day}/03/2021" for day in range(1, 25)], y=Y))
    saved(path, day=[f"04/{day}/2021" for day in range(1, 25)], y=Y)
    monkeypatch.setattr(files, "_PIECE_CHARACTERS", 100)
    target = Target(task="regression", name="y")
    with pytest.raises(jn.DataError, match="another order than in training"):
        list(table_examples(path, inputs, target, TextStyle(), "float32", False, None, None))


def test_the_decimal_mark_applies_to_parquets_text(path):
    file = parquet(path, "SELECT i || ',250' AS a, i / 7 AS y FROM range(1, 25) r(i)")
    assert as_read(fitted(file, decimal=",")[1], file)[0][0][:2] == [1.25, 2.25]


def test_whole_training_numbers_settle_no_decimal_mark(path):
    _, inputs = fitted(saved(path, a=range(5, 29), b=range(9, 33), y=range(50, 74)))
    path.write_text("a;b\n1,250;7\n")
    with pytest.raises(jn.FileFormatError, match="--decimal"):
        as_read(inputs, path)
    assert as_read(inputs, path, decimal=",")[0] == [[1.25], [7]]


@pytest.mark.parametrize("most_columns", [1, 256])
def test_leading_zeros_make_codes(most_columns, path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_COLUMNS", most_columns)
    numbers = {
        "DepTime": ["0830", "1415", "0005"] * 8,
        "amount": [f"{7 * index:06}" for index in range(24)],
        "slip": ["05", *[3, 8] * 11, 20],
    }
    _, inputs = fitted(saved(path, **numbers, postcode=["01067", " 04109", "80331"] * 8, y=Y))
    assert [each.column for each in inputs.numbers] == list(numbers)
    new = dict.fromkeys(numbers, (1,) * 4) | {"postcode": [1067, "04109", 80331.0, 1068]}
    assert categories(inputs, new) == ["01067", "04109", "80331", "unseen"]


def test_a_target_of_codes_is_classes(path):
    codes = [f"{37 * index:05}" for index in range(12)]
    table, _ = fitted(saved(path, x=Y, y=codes * 2))
    assert read_target(table, Config(target="y"))[1] == codes


@pytest.mark.parametrize(("last", "options"), [("V9", {}), ("9", {"categorical": ["code"]})])
def test_zeros_tell_codes_apart(last, options, path):
    codes = ["3.1", "3.10", "038", "38", last, last + "1", last + "2", last + "3"]
    _, inputs = fitted(saved(path, code=codes * 3, y=Y), **options)
    new = ["3.10", "3.1", "38.0", "038"]
    expected = ["3.10", "3.1", "38", "038"]
    assert categories(inputs, saved(path, code=new, other=range(4))) == categories(inputs, {"code": new}) == expected
    for text in ("3.10,1\n3.1,2\n", "code;other\n3,10;1\n3,1;2\n"):
        path.write_text(text)
        assert categories(inputs, path) == expected[:2]


@pytest.mark.parametrize("name", ["shop_id", "hash"])
def test_long_ids_stay_apart(name, path):
    expected = [*map(str, LONG)]
    saved(path, **{name: LONG * 6}, y=Y)
    for file in (path, parquet(path, f"FROM read_csv('{path}', types = ['BIGINT'])")):
        table, inputs = fitted(file)
        assert table[name].groups()[1] == categories(inputs, file)[:4] == expected
    assert categories(inputs, {name: np.array([*LONG, 2**62 + 3])}) == [*expected, "unseen"]
    assert categories(inputs, {name: pd.array([*LONG, None], "Int64")})[:4] == expected


def test_a_model_that_knows_rounded_ids_and_error_values_still_finds_them():
    known = ["4.611686018427388e+18", "#REF!"]
    assert as_indices(from_python({"a": [2**62 + 1, "#REF!"]})[0], known, ()).values.tolist() == [0, 1]


def test_a_missing_number_is_missing_in_any_spelling(path):
    _, inputs = fitted(saved(path, a=["0.50", "x", "y", "z", "-1.0", "w"] * 4, y=Y), missing=[-1])
    assert categories(inputs, {"a": ["-1", "-1.00", "0.5"]}) == [None, None, "0.50"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2h 50m", 10_200),
        ("1 hr, 5 mins", 3900),
        ("1 Hour and 30 Seconds", 3630),
        ("1,5h", 5400),
        ("-3m20s", -200),
        ("PT1H30M", 5400),
        ("P1M", 2_629_746),
        ("2 days 01:00:00", 176_400),
        ("-1 day, 23:00:00", -3600),
        ("1,500 min", np.nan),
        ("2h 50", np.nan),
        ("5 kg", np.nan),
    ],
)
def test_durations(text, seconds):
    np.testing.assert_equal(parse_duration(text), seconds)


def test_a_column_of_durations_is_a_number(path):
    spans = ["45m", "3h", "", *(f"{hours}h 10m" for hours in range(21))]
    _, inputs = fitted(saved(path, span=spans, tenor=["1d", "1w", "3m"] * 8, y=Y))
    assert [each.column for each in inputs.categories] == ["tenor"]
    for given in (["1h 30m"], ["1:30:00"], [datetime.timedelta(hours=1.5)], np.array([5400 * 10**6], "m8[us]")):
        np.testing.assert_allclose(as_read(inputs, {"span": given, "tenor": ["1d"]})[0], [[5400]])
    with pytest.raises(jn.DataError, match="each with its unit, but row 0 has '90'"):
        as_read(inputs, {"span": [90], "tenor": ["1d"]})


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#NAME?", "#REF!", "#ZAHL!", "#¡VALOR!", "#NV", "Err:502"])
def test_a_spreadsheets_error_values_are_missing(error, path):
    def matrix(gap):
        _, inputs = fitted(saved(path, a=[gap, *Y[1:]], b=[gap, *["#1", "#TAG"] * 11, gap], y=Y))
        return as_read(inputs, path)[1]

    np.testing.assert_array_equal(matrix(error), matrix(""))


def test_headers_with_unnamed_columns_or_dates(path):
    path.write_text("mood,note,,\n" + "good,fine,,\nbad,late,,\n" * 9 + "good,lost,and,found\n")
    assert fitted(path)[0].names == ["mood", "note", "column2", "column3"]
    for names in (
        ["2020-01-31", "2020-02-29", "2020-03-31"],
        ["Jan-20", "Feb-20", "Mar-20"],
        ["8:00", "9:00", "10:00"],
    ):
        assert fitted(saved(path, key=range(24), **dict.fromkeys(names, Y)))[0].names == ["key", *names]
    with pytest.raises(jn.DataError, match="add --header"):
        fitted(saved(path, **dict.fromkeys(["key", "0.5", "0.9", "1.4"], Y)))


def test_parquet_times_do_not_depend_on_the_machines_zone(path):
    file = parquet(path, "SELECT TIMESTAMPTZ '2024-03-01 23:30:00+02' AS t")
    code = "import sys; from jitnet.data.tables.files import *; print(next(TableFile(sys.argv[1], TextStyle()).pieces())[0].texts)"  # noqa: E501
    said = subprocess.check_output([sys.executable, "-c", code, file], env=os.environ | {"TZ": "Asia/Tokyo"}, text=True)
    assert "2024-03-01 21:30:00" in said


def test_utc_and_local_times_are_not_mixed_up(path):
    file = parquet(path, "SELECT TIMESTAMPTZ '2024-03-01 00:00+00' + to_hours(i) AS t, i / 7 AS y FROM range(48) r(i)")
    _, inputs = fitted(file)
    local = pd.date_range("2024-03-01 09:00", periods=48, freq="h", tz=datetime.timezone(datetime.timedelta(hours=9)))
    assert as_read(inputs, {"t": local})[0] == as_read(inputs, file)[0]
    _, inputs = fitted(saved(path, t=local[:24], y=Y))
    with pytest.raises(jn.DataError, match="trained on local times"):
        as_read(inputs, file)


def test_percentages_take_the_scale_of_the_training_column(path):
    _, inputs = fitted(saved(path, share=Y / 4, points=Y * 20, marked=[f"{each / 4}%" for each in Y], y=Y))
    given = dict.fromkeys(["share", "points", "marked"], ("12%",))
    assert as_read(inputs, given)[0] == [[0.12], [12], [12]]
    assert as_read(inputs.model_copy(update={"conventions": Conventions()}), given)[0] == [[12]] * 3
