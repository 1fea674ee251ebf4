"""`--forecast` on short series, slow movers, and files as tills and spreadsheets export them."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jitnet as jn
from jitnet.runs.forecasts.smoothing import smoothed
from jitnet.runs.recipe import SeriesInputs
from jitnet.runs.report import charts
from tests.cli.support import jitnet, metrics, predictions, write
from tests.cli.test_averaging import columns, exported
from tests.cli.test_forecasts import days
from tests.cli.test_tables import prepared, train

pytestmark = pytest.mark.filterwarnings("ignore:.*too short a stretch")


@pytest.fixture(autouse=True)
def _without_charts(monkeypatch):
    monkeypatch.setattr(charts, "as_svg", lambda *_: "")


def months(count, start="2019-01"):
    return np.datetime64(start) + np.arange(count)


def forecast(rows, steps, *arguments):
    train(rows, "--target", "y", "--forecast", steps, "--overwrite", *arguments)
    return jn.load_predictor("run").forecast("data.csv")


def refusal(rows, *arguments):
    return jitnet(
        "train", "--data", write("data.csv", rows), "--target", "y", "--forecast", 2, *arguments, code=1
    ).stderr


def times_ahead(times, steps):
    data = prepared(columns(when=times, y=5 + np.arange(len(times)) % 3), target="y", forecast=steps)
    (series,), inputs = data.windows.series, data.windows.inputs
    assert series.end == len(times)
    return inputs.table.clock.texts(series.times[series.end :])


def test_the_loop_is_the_likelihood_weighted_mean_of_plain_smoothing():
    y, steps, results = np.random.default_rng(0).normal(0.3, 1, 20).cumsum(), np.arange(1, 4), [[], []]
    slope, alphas = np.polyfit(np.arange(20), y, 1)[0], (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1)
    settings = [(0, 0, 1, slope / 2, 1), (1, 0, 1, 0, 1)]
    settings += [(1, share, phi, slope, 1 / (9 * np.e)) for share in (0, 0.1, 0.4) for phi in (0.85, 0.95, 0.99)]
    for alpha, (family, share, phi, trend, prior) in itertools.product(alphas, settings):
        level, squares = y[0], 0
        for count, value in enumerate(y[1:], 2):
            error = value - level - phi * trend
            level, trend = level + phi * trend + max(alpha, 1 / count) * error, phi * trend + share * alpha * error
            squares += error**2
        results[family].append([prior * squares ** (-19 / 2), *(level + trend * np.cumsum(phi**steps))])
    expected = np.mean([np.average(each[:, 1:], 0, each[:, 0]) for each in map(np.array, results)], 0)
    inputs = SeriesInputs.model_construct(window=32, season=1, steps=3, logarithmic=False)
    net = jn.Graph(x := jn.Input((35,)), smoothed(x, inputs).forecast)
    np.testing.assert_allclose(net.predict(np.r_[np.full(12, 99), y, 0, -50, 20][None])[0, :, 0], expected, 1e-4)


def test_one_short_seasonal_series_trains_no_network_and_exports():
    season = np.array([5, 4, 6, 8, 11, 14, 17, 16, 12, 9, 7, 13])
    y = np.tile(season, 4) * (20 + np.arange(48) / 5) * np.random.default_rng(0).normal(1, 0.02, 48)
    made = forecast(columns(month=months(36), y=y[:36]), 12)
    np.testing.assert_allclose(made["prediction"], y[36:], 0.1)
    assert not Path("run/checkpoint.safetensors").exists()
    inputs, turn = (
        jn.load_predictor("run")._model.inputs,
        2 * np.pi * months(37)[-1].astype("M8[D]").astype(int) / 365.2425,
    )
    row = np.r_[np.full(inputs.window - 30, np.nan), y[6:36], np.sin(turn), np.cos(turn)].astype("f")[None]
    later = jn.load_predictor("run").forecast({"month": months(36)[6:].astype(str), "y": y[6:36]})
    expected = np.c_[later["prediction"], later["p10"], later["p90"]]
    np.testing.assert_allclose(exported("run").run(None, {"input": row})[0][0], expected, 1e-4)
    before = Path("run/model.safetensors").read_bytes()
    jitnet("train", "--resume", "--out", "run")
    assert Path("run/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("y", [[100], [100, 104], [100, 100, 100], [100, 97, 103, 101, 99]])
def test_a_series_too_short_to_test_gets_a_wide_band(y):
    made = forecast(columns(y=y), 6)
    np.testing.assert_allclose(made["prediction"], 100, 0.15)
    assert (made["p10"] < made["prediction"] - 10).all()
    assert (np.diff(made["p90"] - made["p10"]) > 0).all()
    assert "validation" not in metrics("run")


def test_slow_movers_get_their_expected_value_and_counts():
    rng = np.random.default_rng(0)
    demand = (rng.random((40, 60)) < 0.25) * rng.integers(1, 8, (40, 60))
    demand[0], demand[1] = 0, rng.normal(100, 3, 60)
    made = forecast(
        columns(part=np.repeat([f"p{i}" for i in range(40)], 60), month=np.tile(months(60), 40), y=demand.ravel()),
        3,
        "--group",
        "part",
    )
    assert not np.r_[made["prediction"][:3], made["p90"][:3]].any()
    np.testing.assert_allclose(made["prediction"][3:6], 100, 0.05)
    assert made["prediction"][6:].mean() == pytest.approx(1, 0.15)
    assert not made["p10"][6:].any()
    assert set(made["p90"][6:]) <= set(range(1, 8))
    assert metrics("run")["validation"]["rmsse"] < 0.85 * metrics("run")["baseline"]["rmsse"]


def test_zeros_at_night_make_no_slow_mover():
    hours = np.arange(24 * 8)
    y = np.maximum(0, -np.cos(hours * np.pi / 12)).round(3) * np.random.default_rng(0).normal(50, 2, len(hours))
    assert not prepared(columns(t=hours, y=y), target="y", forecast=24).is_slow.any()


@pytest.mark.parametrize("fill", [1e20, -9.96921e36, 2147483647])
def test_a_fill_value_long_ago_changes_nothing(fill):
    y = np.random.default_rng(0).normal(100, 5, 40)
    clean = forecast(columns(y=y), 6)
    y[2] = fill
    with pytest.warns(UserWarning, match="fill values"):
        made = jn.load_predictor("run").forecast({"y": y})
    for name in ("prediction", "p10", "p90"):
        np.testing.assert_allclose(made[name], clean[name], 0.01)


def test_coverage_is_of_origins_that_did_not_set_the_band():
    y = np.random.default_rng(0).normal(size=2000) * np.where(np.arange(2000) < 1800, 1, 0.01)
    forecast(columns(y=y), 1, "--epochs", 1)
    assert metrics("run")["validation"]["coverage"] > 0.9


def test_rows_in_any_order_and_several_group_columns():
    keys = [*itertools.product("AB", ("tea", "jam"), months(12))]
    rows = [["shop", "item", "month", "y"], *([*key, 10 * (1 + i // 12)] for i, key in enumerate(keys))]
    rows[1:] = rows[:0:-1]
    assert "Add --group 'shop' --group 'item'" in refusal(rows)
    made = forecast(rows, 1, "--group", "shop", "--group", "item")
    assert [*zip(made["shop"], made["item"], made["month"], made["prediction"].round(), strict=True)] == [
        (*key, "2020-01-01", y)
        for key, y in zip(itertools.product("BA", ("jam", "tea")), (40, 30, 20, 10), strict=True)
    ]


def test_transactions_are_added_up_but_never_averaged_unasked():
    rows = columns(day=np.repeat(days(66), 3), y=np.tile([1, 2, 4], 66))  # nine weeks, and three days
    assert "--every day" in refusal(rows)
    with pytest.warns(UserWarning, match="The last period, from 2023-03-06, is incomplete"):
        made = forecast(rows, 2, "--every", "week")
    assert made["day"].tolist() == ["2023-03-06", "2023-03-13"]
    np.testing.assert_allclose(made["prediction"], 49, 1e-4)
    with pytest.warns(UserWarning, match="averaged with another row|repeat the time"):
        np.testing.assert_allclose(forecast(rows, 2, "--repeats", "mean")["prediction"], 7 / 3, 1e-4)


def test_absent_days_may_be_zeros_or_gaps():
    rng = np.random.default_rng(0)
    sold = np.flatnonzero(rng.random(400) < 0.3)
    rows = columns(item=["a"] * len(sold), day=days(400)[sold], y=rng.integers(1, 6, len(sold)))
    rows += [("old", day, 1) for day in days(20)]
    assert "--absent zero" in refusal(rows, "--group", "item")
    made = forecast(rows, 1, "--group", "item", "--absent", "zero")
    assert made["prediction"] == pytest.approx([0.9, 0], abs=0.3)
    assert made["day"][0] == made["day"][1]
    notes = prepared(rows, target="y", forecast=1, group="item", absent="gap").notes
    assert f"1 series ended before the others: old ({sold[-1] - 19} steps)" in " ".join(notes)


@pytest.mark.parametrize("names", [months(14).astype(str), [f"{m:%b-%y}" for m in months(14).tolist()]])
def test_a_column_for_each_month(names):
    rows = [["item", *names, "Total"], ["007", *[5] * 14, 70], ["b", "", *[80] * 13, 1040]]
    train(rows, "--target", names[-1], "--forecast", 1)
    made = [(row["item"], row["time"], float(row["prediction"])) for row in predictions("run", "data.csv")]
    assert made == [("007", "2020-03-01", pytest.approx(5)), ("b", "2020-03-01", pytest.approx(80))]


@pytest.mark.parametrize("frequency", ["BME", "BMS", "SMS", "SME", "WOM-2TUE", "LWOM-FRI", "BQE", "bh", "2W-FRI"])
def test_future_dates_follow_the_datas_own_calendar(frequency):
    times = pd.date_range("2019-01-07 09:00" if frequency == "bh" else "2019-01-07", periods=140, freq=frequency)
    assert pd.to_datetime(times_ahead(times[:120].astype(str), 20)).tolist() == times[120:].tolist()


def test_a_payday_that_moves_off_the_weekend_and_a_short_saturday():
    paydays = np.busday_offset(months(30).astype("M8[D]") + 24, 0, "preceding").astype(str)
    assert times_ahead(paydays[:20], 10) == paydays[20:].tolist()
    hours = pd.date_range("2024-01-01", periods=24 * 35, freq="h")
    hours = hours[(hours.hour >= 9) & (hours.hour < np.array([18] * 5 + [13, 0])[hours.weekday])].astype(str)
    assert times_ahead(hours[:-30], 30) == hours[-30:].tolist()


def test_clock_changes():
    times = pd.date_range("2023-10-20", "2024-04-01", freq="h", tz="Europe/Berlin").astype(str)
    assert times_ahead(times[:-40], 40) == times[-40:].tolist()
    naive = columns(when=[each[:19] for each in times[:400]], y=np.arange(400))
    assert "1 row(s) repeat the time" in " ".join(prepared(naive, target="y", forecast=2).notes)


@pytest.mark.parametrize("form", ["%b%y", "%b '%y", "%YM%m", "%Y %B", "%Y/%m"])
def test_spellings_of_a_month(form):
    assert times_ahead([f"{each:{form}}".upper() for each in months(14).tolist()], 1) == ["2020-03-01"]


def test_a_time_in_two_columns():
    times = pd.date_range("2023-03-10", periods=120, freq="h")
    dotted = columns(date=times.strftime("%d/%m/%Y"), time=times.strftime("%H.%M.%S"), y=np.arange(120))
    named = columns(year=2020 + np.arange(24) // 12, month=[f"{m:%b}" for m in months(24).tolist()], y=np.arange(24))
    for rows, expected in ((dotted, "2023-03-15 00:00:00"), (named, "2022-01-01")):
        windows = prepared(rows, target="y", forecast=1).windows
        assert windows.inputs.table.clock.texts(windows.series[0].times[-1:]) == [expected]


def series_of(when, **options):
    data = prepared(columns(when=when, y=10 + np.arange(len(when)) % 2), target="y", forecast=2, **options)
    return data.windows.series[0]


@pytest.mark.parametrize(("last", "whole"), [("2023-03-05", 2), ("2023-12-12", 11), ("2023-12-31", 12)])
def test_an_incomplete_month_is_found_in_a_short_file_and_after_a_holiday(last, whole):
    when = pd.date_range("2023-01-01", last)
    assert series_of(when[(when.month != 8) | (when.day < 5)].astype(str), every="month").end == whole


def test_a_stray_date_is_refused():
    when = ["1970-01-01", *pd.date_range("2023-01-01", periods=60).astype(str)]
    assert "between 1970-01-01 and 2023-01-01" in refusal(columns(when=when, y=np.arange(61)), "--every", "day")


def test_opening_hours_go_by_the_local_clock():
    when = pd.date_range("2024-03-01", "2024-04-20", freq="h", tz="Europe/Berlin")
    series = series_of((when := when[(when.hour >= 9) & (when.hour <= 17)]).astype(str))
    assert series.end == len(when)
    assert series.times[series.end] % 1 == pytest.approx(9 / 24)


def test_months_before_their_years_are_sorted():
    series = series_of(pd.date_range("2021-01-01", periods=24, freq="MS").strftime("%m/%Y")[::-1])
    assert series.values[:2, 0].tolist() == [11, 10]


@pytest.mark.parametrize(("freq", "count"), [("D", 190), ("QS", 5)])
def test_a_monthly_model_refuses_days_and_quarters(freq, count):
    forecast(columns(when=months(14), y=np.arange(14) + 5), 2)
    when = pd.date_range("2023-01-01", periods=count, freq=freq).astype(str)
    with pytest.raises(jn.DataError, match="not one step apart"):
        jn.load_predictor("run").forecast(write("other.csv", columns(when=when, y=np.arange(count) + 5)))


def test_the_dates_ahead_are_not_misled_by_february_or_by_one_saturday():
    thirtieths = series_of([*(f"2022-{month:02}-30" for month in range(3, 13)), "2023-01-30", "2023-02-28"])
    weekdays = series_of(sorted([*pd.bdate_range("2024-01-01", "2024-06-21").astype(str), "2024-03-09"]))
    for series, expected in ((thirtieths, "2023-03-30"), (weekdays, "2024-06-24")):
        assert series.times[series.end] == np.datetime64(expected).astype(int)


def test_a_column_named_week_holds_weeks():
    data = prepared(columns(week=202401 + np.arange(10), y=5 + np.arange(10)), target="y", forecast=3)
    assert data.windows.inputs.table.clock.form == "yyyyww"


@pytest.mark.parametrize("form", ["%m.%Y", "%Y.%m", "%y-%b"])
def test_more_spellings_of_a_month_are_sorted(form):
    newest_first = pd.date_range("2021-01", periods=30, freq="MS").strftime(form)[::-1]
    assert times_ahead(newest_first, 2) == ["2023-07-01", "2023-08-01"]


def test_quarters_after_a_point_and_fiscal_years():
    assert times_ahead([f"{year}.{quarter}" for year in (2021, 2022) for quarter in range(1, 5)], 1) == ["2023-01-01"]
    for form in ("{}-{:02}", "{}/{:02}", "FY{}-20{:02}"):
        assert times_ahead([form.format(2000 + year, year + 1) for year in range(10, 0, -1)], 1) == ["2011-12"]


def test_times_that_cannot_be_read_must_run_from_old_to_new():
    for labels in ([f"Week {week}" for week in range(1, 30)], pd.date_range("2023-01", periods=40).strftime("%d-%b")):
        y = np.arange(len(labels)) + 10.0
        assert forecast(columns(date=labels, y=y), 1)["prediction"] == pytest.approx(y[-1] + 1, abs=0.6)
        assert "old to new" in refusal(columns(date=labels[::-1], y=y[::-1]), "--overwrite")


def test_a_year_and_a_week_in_two_columns():
    weeks = pd.date_range("2020-10-05", periods=30, freq="7D").isocalendar()
    made = forecast(columns(year=weeks.year, week=weeks.week, y=5 + np.arange(30) % 3), 1)
    assert list(made["date"]) == ["2021-05-03"]


def test_the_calendar_of_a_few_rows():
    assert times_ahead(pd.bdate_range("2024-03-04", periods=10).date, 1) == ["2024-03-18"]
    assert times_ahead(["2023-02-01", "2023-03-01"], 2) == ["2023-04-01", "2023-05-01"]


def test_the_blanks_of_a_pivot_table():
    names = [str(each) for each in months(13)]
    rows = [["item", *names], ["a", *[100, ""] * 6, ""], ["b", *[100] * 12, ""], ["c", *[""] * 13]]
    assert "--absent zero" in refusal(rows)
    made = forecast(rows, 2, "--absent", "zero")
    assert list(made["time"]) == ["2020-01-01", "2020-02-01"] * 3
    np.testing.assert_allclose(made["prediction"].reshape(3, 2).mean(1), [50, 100, 0], atol=10)
    np.testing.assert_allclose(forecast(rows, 2, "--absent", "gap")["prediction"], [100] * 4)


def test_a_wide_table_with_totals_and_a_number_as_its_second_key():
    names = [*map(str, months(12)), "2019", "2019 Q4", "Total"]
    rows = [["item", "shop", *names], *(["a", shop, *[shop] * 12, 12 * shop, 3 * shop, 12 * shop] for shop in (7, 8))]
    made = forecast(rows, 1)
    assert (list(made["shop"]), list(made["time"])) == (["7", "8"], ["2020-01-01"] * 2)
    np.testing.assert_allclose(made["prediction"], [7, 8])


def test_a_row_for_each_year_and_a_column_for_each_month():
    names, season = list(pd.date_range("2023-01", periods=12, freq="MS").strftime("%b")), 100 + 10 * np.arange(12)
    rows = [[2023, *season[:6], *[""] * 6], *([year, *season] for year in (2022, 2021, 2020))]
    made = forecast([["Year", *names], *rows], 2)
    assert list(made["time"]) == ["202307", "202308"]
    np.testing.assert_allclose(made["prediction"], season[6:8], rtol=0.03)
    assert "across a new year" in refusal([["Year", *names[3:], *names[:3]], *rows], "--overwrite")


def receipts(is_open):
    random = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.unique(random.integers(0, 42 * 86_400, 12_000)), "s")
    return columns(when=(times := times[is_open(times)]), y=random.gamma(4, 5, len(times)).round(2))


def test_receipts_at_distinct_moments_are_no_series_but_uneven_readings_are():
    rows = receipts(lambda times: times.day < 4)
    assert "--every" in refusal(rows)
    readings = [rows[0], *((row[0], 20 + np.sin(index / 30)) for index, row in enumerate(rows[1:200]))]
    assert forecast(readings, 1, "--quick")["prediction"] == pytest.approx(readings[-1][1], abs=0.1)


def test_nothing_is_sold_while_the_shop_is_shut():
    def is_open(times):
        return (times.hour >= 9) & (times.hour < 18) & (times.weekday < 6)

    made = forecast(receipts(is_open), 48, "--every", "hour", "--quick")
    opens = is_open(pd.to_datetime(made["when"]))
    assert opens.sum() == 9
    assert not made["p90"][~opens].any()
    assert made["prediction"][opens].mean() == pytest.approx(20 * 12_000 / 42 / 24, rel=0.1)


def test_an_empty_cell_does_not_shrink_a_sum():
    y = ["" if day in (58, 66) else 10 for day in range(70)]
    np.testing.assert_allclose(forecast(columns(when=days(70), y=y), 1, "--every", "week")["prediction"], 70)


def test_a_new_item_is_no_slow_mover_but_one_late_sale_is():
    rows = columns(
        item=["new"] * 48 + ["slow"] * 48,
        when=[*months(48)] * 2,
        y=[0] * 42 + [98, 103, 99, 101, 97, 102] + [0] * 47 + [5],
    )
    new, slow = forecast(rows, 1, "--group", "item")["prediction"]
    assert new == pytest.approx(100, abs=3)
    assert slow < 1


def test_many_slow_movers_show_together_that_their_demand_fades():
    rates = 0.6 * 0.98 ** np.arange(52)
    y = np.random.default_rng(0).poisson(rates[:40], (600, 40))
    rows = columns(item=np.repeat(np.arange(600), 40), when=[*months(40)] * 600, y=y.reshape(-1))
    assert forecast(rows, 12, "--group", "item")["prediction"].mean() == pytest.approx(rates[40:].mean(), rel=0.15)


def test_a_spreadsheets_day_numbers_are_dates():
    assert list(forecast(columns(date=[45292, 45323, 45352], y=[5, 6, 7]), 1)["date"]) == ["2024-04-01"]


def test_many_empty_cells_in_a_sum_may_be_zeros():
    when = pd.date_range("2022-01-01", "2023-12-25")
    rows = columns(when=when.date, y=np.where(when.day == 25, "3000", ""))
    assert "--absent zero" in refusal(rows, "--every", "month")
    np.testing.assert_allclose(forecast(rows, 1, "--every", "month", "--absent", "zero")["prediction"], 3000)


def test_a_seasonal_item_is_not_new():
    y = np.where(np.arange(104) % 52 < 26, 0, 100 + np.arange(104) % 5)
    assert forecast(columns(when=days(728)[::7], y=y), 4, "--quick")["prediction"].max() < 20


def test_columns_that_only_resemble_the_time_are_passed_over():
    def clock_of(**given):
        return prepared(columns(**given, y=5 + np.arange(36) % 3), target="y", forecast=1).windows.inputs.table.clock

    starts = pd.date_range("2020-01", periods=36, freq="MS")
    assert clock_of(week=np.arange(36), spend_to_date=40_000 + np.arange(36) ** 2).columns == ["week"]
    assert clock_of(fy=[f"{year}-{year - 1999}" for year in starts.year], date=starts.date).columns == ["date"]
    assert clock_of(year=starts.year, month=starts.month, week=starts.isocalendar().week).columns == ["year", "month"]
    assert clock_of(period=2000.1 + np.arange(36) // 2 + np.arange(36) % 2 / 10).step == 6


def test_a_wide_table_with_two_spellings_of_its_months_is_refused():
    assert "two ways" in refusal([["item", *map(str, months(12)), "01/2020"], ["a", *range(1, 14)], ["b", *[2] * 13]])
