"""From a table to predictions."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import average_precision_score

import jitnet as jn
from jitnet.data.tables import files
from jitnet.runs import run
from jitnet.runs.config import request
from tests.cli.support import NAMES, jitnet, metrics, predictions, sales, write
from tests.support import assert_same_state


def train(rows, *arguments, out="run"):
    return jitnet("train", "--data", write("data.csv", rows), "--out", out, *arguments)


def prepared(rows, **options):
    return run.prepare(request.make_request(None, {"data": write("data.csv", rows), **options}, (), None, False))[1]


def test_regression_in_the_targets_own_units():
    rows, new = sales(), sales(30, seed=1)
    rows[5][6] = ""
    said = train(
        [NAMES, *rows], "--target", "Price", "--test", write("new.csv", [NAMES, *new]), "--drop", "day,grade", "--quick"
    ).stderr
    assert "199 used, of which 40 are held out for validation (at random); skipped 1 (no target)" in said
    assert "Left out: order id (an ID, with 199 values in 199 rows), day (as asked), country (constant)" in said
    figures, true = metrics("run"), np.array([float(row[6]) for row in new])
    assert (figures["task"], figures["rows"]) == ("regression", 199)
    assert figures["validation"]["r2"] > 0.99 > 0.1 > figures["baseline"]["r2"]
    predicted = np.array([float(row["prediction"]) for row in predictions("run/model.safetensors", "new.csv")])
    assert figures["test"]["rmse"] == pytest.approx(np.sqrt(np.mean((predicted - true) ** 2)), rel=1e-5)
    assert json.loads(jitnet("evaluate", "run", "new.csv", "--json").stdout) == figures["test"]

    predictor, frame = jn.load_predictor("run/model.safetensors"), pd.read_csv("new.csv")
    reordered = write(
        "other.csv",
        [["Weight", "extra", " SIZE", "shop"], *([row[4], 1, row[3], row[2]] for row in new)],
        delimiter=";",
    )
    for given in (
        frame,
        frame.convert_dtypes(),
        frame.to_dict("records"),
        frame.to_dict("list"),
        reordered,
        [write("bare.csv", new)],
    ):
        np.testing.assert_allclose(predictor.predict(given), predicted, rtol=1e-6)
    assert 4000 < predictor.predict({"shop": "never seen", "size": 3, "weight": None})[0] < 9000
    assert predictor.evaluate(frame.drop(columns="price"), frame["price"]) == pytest.approx(figures["test"])
    with pytest.raises(jn.DataError, match="y must have 20 values"):
        predictor.evaluate(frame[10:], frame["price"])
    with pytest.raises(jn.ArgumentError, match="load_predictor"):
        jn.load("run/model.safetensors")
    assert jn.load("run/model.safetensors", raw=True).input_shape == (4,)


def test_prediction_goes_a_piece_at_a_time_and_keeps_every_row(monkeypatch):
    train([NAMES, *sales()], "--target", -1, "--epochs", 30, "--quick")
    rows = [NAMES[:-1], *(row[:-1] for row in sales(50, 1)), ["", "", "north", "", "", "", ""]]
    whole = predictions("run", write("new.csv", rows), "--probabilities")
    assert (len(whole), list(whole[0])) == (51, ["prediction", "probability_high", "probability_low"])
    assert np.mean([row["prediction"] == true[-1] for row, true in zip(whole, sales(50, 1), strict=False)]) > 0.8
    monkeypatch.setattr(files, "_PIECE_CHARACTERS", 200)
    assert [row["prediction"] for row in predictions("run", "new.csv")] == [row["prediction"] for row in whole]

    rows[40][3] = "big"
    Path("out.csv").write_text("earlier")
    assert "line 41 has 'big'" in jitnet("predict", "run", write("new.csv", rows), "--out", "out.csv", code=1).stderr
    assert Path("out.csv").read_text() == "earlier"
    assert (
        "needs: 'size'"
        in jitnet("predict", "run", write("new.csv", [row[:3] + row[4:] for row in rows]), code=1).stderr
    )
    assert "would be lost" in jitnet("predict", "run", "new.csv", "--out", "new.csv", code=2).stderr


@pytest.mark.parametrize(("labels", "classes"), [(["10", "9"], [9, 10]), (["007", "08"], ["007", "08"])])
def test_labels_come_back_as_they_were_written(labels, classes):
    train([[index % 2 + 0.1 * index % 0.3, labels[index % 2]] for index in range(60)], "--target", 1, "--quick")
    assert jn.load_predictor("run").classes == classes
    assert [row["prediction"] for row in predictions("run", write("new.csv", [[0], [1]]))] == labels


def test_only_the_training_rows_are_fitted_and_groups_stay_together():
    rows = [
        ["customer", "x", "kind", "y"],
        *([f"c{index // 4}", index**2, f"k{index // 4 % 15}", index / 7] for index in range(80)),
    ]
    data = prepared(rows, target="y", group="customer", validation=0.5, quick=True)
    training, validation = data.split
    assert not set(training // 4) & set(validation // 4)
    assert data.recipe.inputs.numbers[0].center == pytest.approx(np.mean(training**2))
    assert set(data.recipe.inputs.categories[0].values) == {f"k{kind}" for kind in training // 4 % 15}
    assert data.recipe.target.center == [pytest.approx(training.mean() / 7)]


def test_a_rare_class_is_the_positive_one():
    x = np.random.default_rng(0).normal(size=(2, 600)).round(3)
    rows = [["x", "y"], *([a, "fraud" if a + b / 2 > 1.7 else "ok"] for a, b in x.T)]
    assert (
        "--class-weight balanced"
        in train(rows, "--target", "y", "--test", "data.csv", "--epochs", 5, "--folds", 2).stderr
    )
    shares = jn.load_predictor("run").predict_proba("data.csv")[:, 0]
    expected = average_precision_score([row[1] == "fraud" for row in rows[1:]], shares)
    assert metrics("run")["test"]["average_precision"] == pytest.approx(expected)
    assert metrics("run")["test"]["roc_auc"] > 0.9
    for number, weights in enumerate((["--class-weight", "balanced"], ["--set", "class_weight={fraud: 20}"])):
        train(rows, "--target", "y", "--epochs", 5, "--folds", 2, *weights, out=f"weighed{number}")
        assert jn.load_predictor(f"weighed{number}").predict_proba("data.csv")[:, 0].mean() > 1.5 * shares.mean()


def two_series(steps=150, digits=4):
    day = np.datetime64("2020-01-01")
    rows = (
        [day + np.timedelta64(t, "D"), name, round(level + t / 5 + 10 * np.sin(t / period), digits)]
        for t in range(steps)
        for name, level, period in (("a", 50, 3), ("b", 90, 2))
    )
    return [["day", "site", "level"], *rows]


def test_time_series(monkeypatch):
    rows = two_series(digits=1)  # exact waves are predicted so well that float32's rounding would show in the error
    data = prepared(rows, target="level", group="site", window=6, horizon=2)
    assert data.split[0].tolist() == [*range(7, 121), *range(157, 271)]
    assert data.split[1].tolist() == [*range(121, 150), *range(271, 300)]
    np.testing.assert_allclose(data.recipe.last_values(data.x)[[7, 157], 0], [rows[11][2], rows[12][2]], rtol=1e-6)

    train(rows, "--target", "level", "--group", "site", "--window", 6, "--horizon", 2, "--test", "data.csv")
    assert metrics("run")["validation"]["rmse"] < 0.5 * metrics("run")["baseline"]["rmse"]
    monkeypatch.setattr(files, "_PIECE_CHARACTERS", 100)
    forecasts = jn.load_predictor("run").predict("data.csv")
    assert np.flatnonzero(np.isnan(forecasts)).tolist() == list(range(10))
    errors = forecasts[10:-4] - [row[2] for row in rows[15:]]
    assert metrics("run")["test"]["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    halves = write("old.csv", rows[:101]), write("new.csv", [rows[0], *rows[101:]])
    assert [not row["prediction"] for row in predictions("run", *halves)] == np.isnan(forecasts).tolist()
    newest_first = jitnet(
        "train", "--data", write("back.csv", [rows[0], *rows[:0:-2]]), "--target", 2, "--window", 3, code=1
    )
    assert "goes back in time where line 3" in newest_first.stderr
    years = write("years.csv", [["Year", "y"], *([2020 - index, index % 7 / 2] for index in range(30))])
    assert "goes back in time" in jitnet("train", "--data", years, "--target", "y", "--window", 3, code=1).stderr
    assert "Add --group 'site'" in jitnet("train", "--data", "data.csv", "--target", 2, "--window", 3, code=1).stderr


def test_users_text_stays_text():
    name, labels = 'x"); DROP TABLE t; --<script>$\\frac$', ["=HYPERLINK(1)", "<img src=x>[bold]\x1b[2J"]
    rows = [[name, "<b>$y_$"], *([index % 2 + index % 5 / 3, labels[index % 2]] for index in range(60))]
    said = train(rows, "--target", 1, "--epochs", 20, "--folds", 2).stderr
    assert "\x1b" not in said
    assert name in said
    assert {row["prediction"] for row in predictions("run", "data.csv")} == {"'" + labels[0], labels[1]}
    assert jn.load_predictor("run").classes == sorted(labels)
    train(rows, "--target", 0, "--epochs", 2, out="values")
    for folder in ("run", "values"):
        page, tags, texts = HTMLParser(), [], []
        page.handle_starttag, page.handle_data = lambda *tag, tags=tags: tags.append(tag), texts.append
        page.feed(Path(folder, "report.html").read_text("utf-8"))
        assert not {"script", "img", "b", "link"} & {tag for tag, _ in tags}
        assert all(value.startswith("#") for _, pairs in tags for key, value in pairs if key.endswith(("href", "src")))
        assert {"Worst mistakes", "epoch", "Config"} <= set(texts)
    assert f"true {name}" in texts


def test_set_and_print_config():
    arguments = ["--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", 2]
    arguments += ["--set", "model.0.units=7", "--set", "schedule.pct_start=0.1", "--set", "loss=huber"]
    text = jitnet("train", *arguments, "--print-config").stdout
    config = yaml.safe_load(text)
    assert (config["model"][0]["units"], config["schedule"], config["loss"]) == (
        7,
        {"type": "one_cycle", "pct_start": 0.1},
        "huber",
    )
    assert not Path("runs").exists()
    jitnet("train", *arguments)
    jitnet("train", config=text)
    assert_same_state(
        *(jn.load(f"runs/{name}/model.safetensors", raw=True).state_dict() for name in ("data", "data-2"))
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the column to predict with --target"),
        (["--target", "prize"], "no column 'prize'. Did you mean 'price'"),
        (["--target", "country"], "always 'NZ'"),
        (["--target", "day"], "too many for classes"),
        (["--target", "shop", "--task", "regression"], "line 2 has"),
        (["--target", "price", "--horizon", 2], "needs --window"),
        (["--target", "price", "--window", 500], "smaller --window"),
        (["--target", "price", "--image-size", 8], "image_size is for images"),
        (["--target", "price", "--set", "loss=cross_entropy"], "does not suit regression"),
        (["--target", "price", "--set", "epoch=2"], "--set has an unknown key 'epoch'. Did you mean 'epochs'"),
        (["--target", "price", "--set", "model.7.units=2"], "position from 0 to 2"),
        (["--target", "price", "--set", "optimizer.momentun=2"], "In the config's optimizer: Muon has no option"),
        (["--target", "price", "--test", "absent.csv"], "absent.csv: No such file"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(arguments, message):
    assert message in jitnet("train", "--data", write("data.csv", [NAMES, *sales()]), *arguments, code=1).stderr
    assert not Path("runs").exists()
