"""Finding the time of a series, in each of its forms."""

import numpy as np
import pandas as pd
import pytest

import jitnet as jn
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import describe_times, require_order
from jitnet.data.tables.clock_search import find_clock
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.roles import role_of


def span(frequency, start="2020-01-31", count=60):
    return pd.date_range(start, periods=count, freq=frequency)


def clock_of(columns, groups=None):
    table = from_python(columns)
    roles = {column.name: role_of(table, column, TextStyle()) for column in table.columns}
    groups = np.zeros(len(table), int) if groups is None else groups
    return find_clock(table, roles, TextStyle(), groups), table, groups


HOURS, MONTHS = span("h"), span("MS")
FORMS = {
    "days": ({"when": span("D").strftime("%d.%m.%Y")}, ["2020-03-31", "2020-04-01"]),
    "hours": ({"when": HOURS.astype(str)}, ["2020-02-02 12:00:00", "2020-02-02 13:00:00"]),
    "ten minutes": ({"when": span("10min").astype(str)}, ["2020-01-31 10:00:00", "2020-01-31 10:10:00"]),
    "weekdays": ({"when": span("B").astype(str)}, ["2020-04-24", "2020-04-27"]),
    "three days a week": (
        {"when": pd.bdate_range("2020-01-06", periods=59, freq="C", weekmask="1010100").astype(str)},
        ["2020-05-22", "2020-05-25"],
    ),
    "named quarters": (
        {"q": pd.period_range("2000", periods=60, freq="Q").astype(str)},
        ["2015-01-01", "2015-04-01"],
    ),
    "yyyyww": ({"week": span("7D", count=48).strftime("%G%V").astype(int)}, ["202053", "202101"]),
    "four weeks": ({"when": span("28D", count=12).astype(str)}, ["2021-01-01", "2021-01-29"]),
    "months": ({"when": MONTHS.strftime("%Y-%m")}, ["2025-02-01", "2025-03-01"]),
    "months' ends": ({"when": span("ME").astype(str)}, ["2025-01-31", "2025-02-28"]),
    "quarters": ({"when": span("QS", count=8).astype(str)}, ["2022-04-01", "2022-07-01"]),
    "yyyymmdd": ({"trade": span("D").strftime("%Y%m%d").astype(int)}, ["20200331", "20200401"]),
    "yyyymm": ({"period": MONTHS.strftime("%Y%m").astype(int)}, ["202502", "202503"]),
    "unix": ({"at": 1_700_000_000 + 60 * np.arange(60)}, ["1700003600", "1700003660"]),
    "unix ms": ({"ts": 1_700_000_000_000 + 500 * np.arange(60)}, ["1700000030000", "1700000030500"]),
    "years": ({"Year": 1900 + 2 * np.arange(60)}, ["2020", "2022"]),
    "a count": ({"hour": 1 + np.arange(60)}, ["61", "62"]),
    "date and hour": (
        {"date": HOURS.strftime("%Y-%m-%d"), "Hour": HOURS.hour},
        ["2020-02-02 12:00:00", "2020-02-02 13:00:00"],
    ),
    "date and clock": (
        {"d": HOURS.strftime("%Y-%m-%d"), "c": HOURS.strftime("%H:%M")},
        ["2020-02-02 12:00:00", "2020-02-02 13:00:00"],
    ),
    "year and month": ({"year": MONTHS.year, "month": MONTHS.month}, ["2025-02-01", "2025-03-01"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_goes_on_in_either_order(form):
    columns, following = FORMS[form]
    clock, table, groups = clock_of(columns)
    assert clock.texts(clock.moved(clock.times(table, TextStyle())[-1], np.array([1, 2]))) == following
    assert len(describe_times(clock, table, TextStyle(), groups, "")) == 1
    same, backwards, _ = clock_of({name: values[::-1] for name, values in columns.items()})
    assert same == clock
    with pytest.raises(jn.DataError, match="goes back in time where row 1"):
        require_order(backwards, clock.column, clock.times(backwards, TextStyle()), groups)
    kept = np.r_[:3, 2, 7 : len(table)]
    notes = describe_times(
        *clock_of({name: values[kept] for name, values in columns.items()})[:2], TextStyle(), groups[kept], ""
    )
    assert "of 4 steps, is before row 4" in notes[1]
    assert "1 row(s) repeat the time before them, the first in row 3" in notes[2]


@pytest.mark.parametrize("order", [np.arange(40), np.arange(40).reshape(20, 2).T.ravel()])
@pytest.mark.parametrize("times", [span("D", count=20).astype(str), 1990 + np.arange(20)])
def test_repeated_times_ask_for_the_group(times, order):
    columns = {"year": np.repeat(times, 2)[order], "load": np.sin(order), "store": order % 2}
    with pytest.raises(jn.DataError, match="Add --group 'store'"):
        clock_of(columns)
    assert clock_of(columns, order % 2)[0].column == "year"


def test_numbers_that_are_not_the_time():
    noise = np.random.default_rng(0).random(60)
    assert not clock_of({"hour": HOURS.hour, "time": noise, "people": 1.3e9 + 1e6 * noise.cumsum()})[0]
