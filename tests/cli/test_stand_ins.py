"""Numbers such as -9999 that stand for a missing value."""

import numpy as np
import onnxruntime
import pytest

import jitnet as jn
from jitnet.data.tables.stand_ins import find_stand_ins
from tests.cli.support import jitnet, metrics, write
from tests.cli.test_averaging import columns
from tests.cli.test_tables import prepared, train

X = np.random.default_rng(0).uniform(10, 60, 120).round(2)
ROWS = np.arange(len(X))


def with_gaps(values, gap, every=7):
    return [gap if row % every == 3 else value for row, value in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ([*X, -9999], [-9999]),
        ([*X, -999.9, -999.9, 9999], [-999.9, 9999]),
        ([*X, -200, -200], [-200]),
        ([0, 1, 1, 0, 98, 99], [98, 99]),
        ([*(X - 35) * 900, *[-9999] * 9], [-9999]),
        ([*(X - 35) * 900, -9999], []),
        ([*range(100), 99, 99], []),
        ([*X * 10, 999, 999], []),
        ([*X, 5000, 5000], []),
        ([0, 0, 99, 99], []),
    ],
)
def test_which_numbers_stand_in(values, found):
    assert [each.value for each in find_stand_ins(np.array(values, float))] == found


@pytest.mark.parametrize(
    ("values", "gap"),
    [(X, -9999), ([f"{each} mm" for each in X], "-9999 mm"), (np.datetime64("2020-01-01") + ROWS * 5, "9999-12-31")],
)
def test_an_input_trains_as_if_it_were_empty(values, gap):
    data, clean = (prepared(columns(x=with_gaps(values, each), y=X), target="y") for each in (gap, ""))
    np.testing.assert_array_equal(data.x, clean.x)
    assert f"Taken as missing values: {str(gap).removesuffix(' mm')} in x." in "\n".join(data.notes)
    assert not prepared(columns(x=with_gaps(values, gap), y=X), target="y", missing=[""]).recipe.inputs.flags


def test_flags_keep_what_each_stand_in_means_in_python_and_in_onnx():
    days = np.where(ROWS % 4 == 0, np.resize([999, -9999, np.nan], len(X)), X)
    y = np.select([days == 999, days == -9999, np.isnan(days)], [100, 0, 50], X)
    train(columns(days=days, other=X[::-1], y=y), "--target", "y", "--quick")
    new, predictor = {"days": [999, -9999, np.nan, 20], "other": [30] * 4}, jn.load_predictor("run")
    np.testing.assert_allclose(predictor.predict(new), [100, 0, 50, 20], atol=5)
    with pytest.warns(UserWarning, match="taken as missing: 1 in other"):
        unseen, empty = predictor.predict({"days": [20, 20], "other": [-9999, None]})
    assert unseen == pytest.approx(empty)
    jn.export_onnx(predictor, "model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": np.float32([*new.values()]).T})
    np.testing.assert_allclose(exported[:, 0], predictor.predict(new), atol=1e-3)


def test_a_row_whose_target_stands_in_is_skipped_in_training_and_in_evaluation():
    for out, gap in {"clean": "", "run": -999}.items():
        rows = columns(x=X, y=with_gaps(2 * X, gap))
        said = train(rows, "--target", "y", "--quick", "--epochs", 2, "--test", "data.csv", out=out).stderr
    assert "-999 in the target y" in said
    assert metrics("run") == metrics("clean")
    predictor = jn.load_predictor("run")
    assert predictor.evaluate({"x": X}, with_gaps(2 * X, -9999)) == pytest.approx(metrics("run")["test"])


def test_a_doubtful_target_is_asked_about():
    rows = columns(x=X, y=with_gaps(5 * X, 999))
    with pytest.raises(jn.DataError, match=r"is 999 in 17 rows.*--missing 999"):
        prepared(rows, target="y")
    assert [prepared(rows, target="y", missing=[each]).rows for each in ("999", "")] == [103, 120]
    labels = with_gaps(with_gaps(ROWS % 2, 99), -9999, every=11)
    assert prepared(columns(x=X, y=labels), target="y").recipe.target.classes == ["0", "1", "99"]


@pytest.mark.parametrize("option", ["--forecast", "--window"])
def test_a_series_fills_its_stand_ins(option):
    level = 20 + 5 * np.sin(ROWS / 2)
    rows = columns(t=ROWS, rain=with_gaps(X, -9999, 11), level=with_gaps(level, -9999, 17))
    train(rows, "--target", "level", option, 4, "--epochs", 3)
    assert metrics("run")["validation"]["rmse"] < 5
    rows[-1] = (ROWS[-1], -9999, -9999)
    assert 10 < jn.load_predictor("run").predict(write("new.csv", rows))[-1] < 30
    assert "Resuming after" in jitnet("train", "--resume", "--out", "run").stderr
