"""Models from `jitnet train`, exported with their preprocessing."""

import json

import numpy as np
import pytest

import jitnet as jn
from tests.cli.support import NAMES as COLUMNS
from tests.cli.support import jitnet, sales, write
from tests.cli.test_tables import two_series
from tests.interop.exported import session_for
from tests.support import assert_close


def exported(tmp_path, rows, *arguments):
    jitnet("train", "--data", write(tmp_path / "data.csv", rows), "--out", tmp_path / "run", "--epochs", 3, *arguments)
    jitnet("export", tmp_path / "run/model.safetensors", tmp_path / "model.onnx")
    session = session_for(tmp_path / "model.onnx")
    return session, {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.filterwarnings("ignore:Cells that are unseen")
@pytest.mark.parametrize("target", ["price", "grade"])
def test_a_table_model_needs_only_its_metadata(target, tmp_path):
    training = sales()
    for row in training[::9]:
        row[COLUMNS.index("shop")] = "NA"
    session, metadata = exported(tmp_path, [COLUMNS, *training], "--target", target)
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in sales(20, 1)]
    rows[3]["shop"], rows[4]["shop"] = "unseen", "NA"
    categories = {each["column"]: each["values"] for each in metadata["recipe"]["inputs"]["categories"]}

    def cell(row, column):
        name, _, part = column.partition(":")
        if row[name] == "NA":
            return np.nan
        if name in categories:
            return categories[name].index(row[name]) if row[name] in categories[name] else -1
        if not part:
            return float(row[name])
        days, (period, _, wave) = np.datetime64(row[name]).astype(float), part.partition("_")
        return getattr(np, wave)(2 * np.pi * days / {"year": 365.2425, "week": 7}[period]) if wave else days

    outputs = session.run(
        None, {"input": np.array([[cell(row, column) for column in metadata["columns"]] for row in rows], np.float32)}
    )
    predictor = jn.load_predictor(tmp_path / "run")
    assert metadata["classes"] == predictor.classes
    assert_close(outputs[-1], predictor.predict_proba(rows) if predictor.classes else predictor.predict(rows)[:, None])


def test_a_window_has_its_missing_values_filled(tmp_path):
    levels = [row[2:] for row in two_series()[1::2]]
    levels[20] = ["NA"]
    session, _ = exported(tmp_path, levels, "--target", 0, "--window", 5)
    for end in (levels[-5:], [[60], [np.nan], [np.nan], [np.nan], [63]], [[60], [61], [62], [np.nan], [np.nan]]):
        (forecast,) = session.run(None, {"input": np.array([end], np.float32)})
        assert_close(forecast[0], jn.load_predictor(tmp_path / "run").predict(levels + end)[-1:])


def test_a_forecast_agrees_on_any_window(tmp_path):
    steps, rng = np.arange(120), np.random.default_rng(0)
    sold = np.exp(steps / 20 + rng.normal(0, 0.05, 120))
    session, metadata = exported(tmp_path, [["sold"], *sold[:, None]], "--target", "sold", "--forecast", 3)
    inputs, predictor = metadata["recipe"]["inputs"], jn.load_predictor(tmp_path / "run")
    assert inputs["logarithmic"]
    last = sold[-max(8, inputs["window"]) :]
    with_zero, falling = np.where(last == last[-2], 0, last), np.linspace(40, 0, len(last))
    windows = [last, with_zero, last - last[-2], falling, 0 * last, 0 * last + 7, 1e-12 * with_zero, 1e25 * with_zero]
    windows = np.array(windows, np.float32)
    (found,) = session.run(None, {"input": windows[:, -inputs["window"] :]})
    for window, forecast in zip(windows.astype(float), found, strict=True):
        columns = predictor.forecast({"sold": window})
        wanted = np.transpose([columns[name] for name in ("prediction", "p10", "p90")])
        assert_close(forecast, wanted, 1e-5, np.abs(window).max() or 1)


@pytest.mark.filterwarnings("ignore:The series ends in too short")
@pytest.mark.parametrize("with_covariate", [False, True])
def test_a_forecast_agrees_on_new_items_short_series_and_long_gaps(with_covariate, tmp_path):
    rng = np.random.default_rng(0)

    def sales(count):
        heat = rng.normal(20, 3, count).round(1)
        sold = (30 + 8 * np.sin(np.arange(count) * np.pi / 2) + np.roll(heat, 1) + rng.normal(0, 1, count)).round()
        return {"sold": sold} | ({"heat": heat} if with_covariate else {})

    columns = sales(200)
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    session, metadata = exported(tmp_path, rows, "--target", "sold", "--forecast", 3, "--season", 4)
    predictor, inputs = jn.load_predictor(tmp_path / "run"), metadata["recipe"]["inputs"]
    window, recent = inputs["window"], inputs["recent"]
    changes = [
        (window, slice(-9), 0),  # a launch
        (window, slice(-3), 0),
        (30, slice(-11), 0),
        (20, slice(2), 0),  # zeros that chance explains
        (40, np.r_[:14, 25:33], 0),  # zeros that come back
        (window, slice(None), 0),
        (window, slice(2, -6), np.nan),  # a long gap
        (window, slice(-5, -3), np.nan),
        *((count, slice(0), 0) for count in (1, 2, 3, 5, 10)),
    ]
    for count, places, value in changes:
        columns = sales(count)
        columns["sold"][places] = value
        padded = [np.r_[np.full(window, np.nan), each] for each in columns.values()]
        row = np.concatenate([each[-length:] for each, length in zip(padded, (window, recent), strict=False)])
        (found,) = session.run(None, {"input": np.float32([row])})
        wanted = predictor.forecast(columns)
        assert_close(found[0], np.transpose([wanted[name] for name in ("prediction", "p10", "p90")]), 1e-5, 50)


def test_a_forecast_fills_missing_values_and_stand_ins(tmp_path):
    heat, price = np.random.default_rng(0).normal(20, 3, (2, 122)).round(1)
    sold = 2 * np.roll(heat, 1) - price
    rows = [["sold", "heat", "price"], *zip(sold[:120], heat, price, strict=False)]
    session, metadata = exported(tmp_path, rows, "--target", "sold", "--forecast", 2, "--known", "price")
    window, recent = (metadata["recipe"]["inputs"][key] for key in ("window", "recent"))
    sold[118], sold[120:], heat[:], price[120] = -9999, np.nan, np.nan, -9999
    row = np.r_[sold[120 - window : 120], heat[120 - recent : 120], price[120 - recent :]]
    (found,) = session.run(None, {"input": np.float32([row])})
    wanted = jn.load_predictor(tmp_path / "run").predict({"sold": sold, "heat": heat, "price": price})
    assert_close(found[0, :, 0], wanted)


@pytest.mark.parametrize("kind", [("--quick",), ("--window", 4), ("--forecast", 2)])
def test_a_target_that_float32_cannot_tell_apart(kind, tmp_path):
    columns = {"stamp": 1.7e9 + np.random.default_rng(0).normal(0, 20, 100).round()}
    if kind == ("--quick",):
        columns = {"x": columns["stamp"] - 1.7e9, "stamp": columns["stamp"] + np.arange(100) % 7}
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    session, _ = exported(tmp_path, rows, "--target", "stamp", *kind)
    (given,), values = session.get_inputs(), np.array(rows[1:])[:, 0]
    x = values[-np.prod(given.shape[1:]) :].reshape(1, *given.shape[1:])
    (found,) = session.run(None, {"input": x.astype(np.float64 if "double" in given.type else np.float32)})
    wanted = jn.load_predictor(tmp_path / "run").predict(columns)
    np.testing.assert_allclose(found.reshape(-1)[0], wanted[0 if "--forecast" in kind else -1], rtol=0, atol=1e-2)
