"""`--forecast`"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jitnet as jn
from tests.cli.support import jitnet, metrics, predictions, write
from tests.cli.test_averaging import columns, exported, state
from tests.cli.test_tables import prepared, train
from tests.support import assert_same_state

WEEK = np.array([0, 1, 2, 3, 6, 9, -4]) / 20


def days(count, start="2023-01-02"):
    return np.datetime64(start) + np.arange(count)


def shops(count=250):
    """Three series that differ in size by millions, with 2% of noise. Their rows take turns."""
    rng, steps = np.random.default_rng(0), np.arange(count)
    sales = (1 + WEEK[steps % 7] + steps / 500)[:, None] * rng.normal(1, 0.02, (count, 3)) * [1e7, 10, 3000]
    return columns(day=np.repeat(days(count), 3), shop=["mall", "=kiosk", "barn"] * count, sales=sales.ravel())


def test_every_series_gets_its_steps_dates_and_band():
    rows, arguments = shops(257), ["--target", "sales", "--group", "shop", "--forecast", 7, "--epochs", 10]
    said = train(rows[:-21], *arguments).stderr
    assert "the season is 7 steps" in said
    figures = metrics("run")
    assert figures["validation"]["mase"] - 1e-6 <= figures["smoothing"]["mase"] < figures["last_season"]["mase"]
    assert figures["linear"]["mase"] < figures["last_season"]["mase"] < figures["baseline"]["mase"]
    made = predictions("run", "data.csv")
    assert list(made[0]) == ["shop", "step", "day", "prediction", "p10", "p90"]
    wanted = [
        (name, str(step + 1), str(day))
        for name in ("mall", "'=kiosk", "barn")
        for step, day in enumerate(days(257)[250:])
    ]
    assert [(row["shop"], row["step"], row["day"]) for row in made] == wanted
    middle, low, high = (np.array([float(row[name]) for row in made]) for name in ("prediction", "p10", "p90"))
    true = np.array([row[2] for row in rows[-21:]]).reshape(7, 3).T.ravel()
    np.testing.assert_allclose(middle, true, 0.08)
    assert (low < middle).all() and (middle < high).all()  # noqa: PT018
    assert 0.55 < np.mean((low < true) & (true < high)) < 1
    report = Path("run/report.html").read_text("utf-8")
    assert report.index("The forecast<") < report.index(">Sep<") < report.index("Forecasts over what happened")

    predictor, frame = jn.load_predictor("run"), pd.read_csv("data.csv")
    np.testing.assert_allclose(predictor.predict(frame), middle, 1e-6)
    np.testing.assert_allclose(predictor.forecast(frame.assign(sales=frame.sales * 50))["p90"], high * 50, 1e-4)
    assert 0 < json.loads(jitnet("evaluate", "run", "data.csv", "--json").stdout)["smape"] < 3
    window = frame.sales[frame.shop == "barn"].to_numpy()[-predictor._model.inputs.window :]
    x = np.r_[window, np.sin(turn := 2 * np.pi * days(251)[-1].astype(int) / 7), np.cos(turn)].astype("f")[None]
    np.testing.assert_allclose(exported("run").run(None, {"input": x})[0][0], np.c_[middle, low, high][14:], 1e-4)

    short = write("short.csv", [rows[0], *rows[1:10]])
    assert "3 series (mall, =kiosk, barn) end(s) in too short a stretch" in jitnet("predict", "run", short).stderr
    assert all(5 < float(row["prediction"]) < 20 for row in predictions("run", short)[7:14])
    jitnet("train", "run/config.yaml", "--out", "again")
    jitnet("train", "--resume", "--out", "run")
    assert_same_state(state("again"), state("run"))


def test_covariates_from_the_past_and_known_ahead():
    rng = np.random.default_rng(0)
    orders, offer = rng.normal(size=903), rng.random(903) < 0.3
    y = 50 + 3 * np.roll(orders, 3) + 8 * offer + rng.normal(0, 0.3, 903)
    rows = columns(
        t=np.arange(903),
        orders=[*orders[:900], "", "", ""],
        offer=np.where(offer, "on", "off"),
        y=[*y[:900], "", "", ""],
    )
    train(rows, "--target", "y", "--forecast", 3, "--known", "offer")
    assert metrics("run")["validation"]["mae"] < 0.4 * metrics("run")["linear"]["mae"]
    made = predictions("run", "data.csv")
    assert [row["t"] for row in made] == ["900", "901", "902"]
    np.testing.assert_allclose([float(row["prediction"]) for row in made], y[900:], atol=3)
    assert "needs 'offer' for the 3 steps" in jitnet("predict", "run", write("less.csv", rows[:-1]), code=1).stderr


def test_a_random_walk_is_not_claimed():
    walk = np.random.default_rng(1).normal(size=600).cumsum()
    said = train(columns(y=walk), "--target", "y", "--forecast", 5, "--quick").stderr
    assert "no season" in said
    assert "does no better than its baseline" in said
    assert list(predictions("run", "data.csv")[0]) == ["step", "prediction", "p10", "p90"]


def test_no_input_holds_the_future_and_the_backtest_is_later_than_training():
    values = np.arange(300.0)
    kept = np.r_[:100, 160:200, 201:300]  # a long gap and a short one
    data = prepared(columns(day=days(300)[kept], y=values[kept]), target="y", forecast=4, window=10, season=3)
    windows = data.windows
    for origins in (data.every, data.late):
        x, y = (windows.in_own_units(each, origins) for each in (windows.past(origins, 10), windows.y(origins)))
        assert (x.max(1) < y[:, 0]).all()
        assert (y[:, 0] - x.min(1) < 12).all()
        np.testing.assert_allclose(np.nan_to_num(y - y[:, :1] - np.arange(4)), 0, atol=1e-9)
    assert windows.steps[data.early].max() + 4 <= windows.steps[data.late].min() == 240


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--forecast", 2000], "too few for a forecast of 2,000"),
        (["--forecast", 5, "--every", "lunch"], "--every must be one of"),
        (["--every", "day"], "--every needs --forecast"),
        (["--forecast", 5, "--known", "sales"], "'sales' is the target"),
        (["--forecast", 5, "--horizon", 2, "--window", 9], "horizon cannot go with --forecast"),
        (["--forecast", 5, "--season", 7, "--window", 7], "longer than the season"),
        (["--forecast", 5, "--folds", 3], "would train on the future"),
        (["--forecast", 5, "--set", "model.unit=3"], "Did you mean 'units'"),
        (["--season", 5], "--season needs --forecast"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(arguments, message):
    given = ["train", "--data", write("data.csv", shops()), "--target", "sales", "--group", "shop", *arguments]
    assert message in jitnet(*given, code=1).stderr
    assert not Path("runs").exists()


def test_windows_fill_holes_and_stop_at_gaps():
    level = (100 + np.arange(400) + np.random.default_rng(0).normal(size=400)).astype(object)
    level[:3] = level[10::9] = ""
    kept = np.r_[:150, 240:400]
    rows = columns(day=days(400)[kept], level=level[kept])
    said = train(rows, "--target", "level", "--window", 8, "--epochs", 3).stderr
    assert "the longest, of 90 steps, is before line 152" in said
    assert metrics("run")["validation"]["rmse"] < 0.8 * metrics("run")["baseline"]["rmse"] < 2
    made = jn.load_predictor("run").predict("data.csv")
    assert np.flatnonzero(np.isnan(made)).tolist() == [*range(10), *range(150, 157)]
    assert np.nanmax(np.abs(made - kept - 101)) < 4


@pytest.mark.parametrize("model", [(), ("--set", "model=[flatten, {type: dense, units: 1}]")])
def test_windows_of_series_of_different_sizes(model):
    rows = shops()
    rows += [(day, name, size) for name, size in (("still", 7), ("huge", 1e12)) for day in days(30)]
    train(rows, "--target", "sales", "--group", "shop", "--window", 14, "--epochs", 5, *model)
    made, true = jn.load_predictor("run").predict("data.csv"), np.array([row[2] for row in rows[1:]])
    np.testing.assert_allclose(made[39:747], true[42:750], 0.2)
    x = np.c_[np.zeros((14, len(jn.load_predictor("run")._model.recipe.inputs.numbers) - 1)), true[1:42:3]]
    assert 5 < exported("run").run(None, {"input": x[None].astype("f")})[0].item() < 20


def test_names_that_look_like_numbers_other_steps_and_a_series_of_one_row():
    noise = np.random.default_rng(0).normal(1, 0.05, (60, 2))
    rows = columns(day=np.repeat(days(60), 2), id=["1.1", "1.10"] * 60, y=(noise * [10, 1000]).ravel())
    train([*rows, (days(1)[0], "new", 500)], "--target", "y", "--group", "id", "--forecast", 1, "--epochs", 1)
    with pytest.warns(UserWarning, match="too short"):
        made = jn.load_predictor("run").forecast("data.csv")
    assert made["id"].tolist() == ["1.1", "1.10", "new"]
    np.testing.assert_allclose(made["prediction"], [10, 1000, 500], 0.15)
    assert 400 < made["p10"][2] < 480
    assert "not one step apart" in jitnet("predict", "run", write("weekly.csv", rows[::14]), code=1).stderr
    assert "1 gap(s)" in jitnet("predict", "run", write("gap.csv", rows[:21:2] + rows[30::2])).stderr


def test_uneven_times_ahead_are_those_of_the_rows():
    times = (days(30)[:, None] + np.arange(9, 13).astype("m8[h]")).ravel().astype("M8[s]")
    offer = np.random.default_rng(0).integers(2, size=120)
    train(
        columns(time=times, offer=offer, y=[*(5 + offer[:116]), *[""] * 4]),
        "--target",
        "y",
        "--forecast",
        4,
        "--known",
        "offer",
        "--epochs",
        1,
    )
    assert [row["time"] for row in predictions("run", "data.csv")] == [
        str(each).replace("T", " ") for each in times[-4:]
    ]
