"""The model that a table gets with no settings."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml

import jitnet as jn
from jitnet.data.splits import folds_of
from jitnet.runs import resumable_fits as fits
from jitnet.runs.tables import linear
from tests.cli.support import NAMES, jitnet, metrics, predictions, sales, write
from tests.cli.test_tables import prepared, train
from tests.support import assert_same_state

BRIEFLY = ("--epochs", 20, "--folds", 2)


def columns(**values):
    return [list(values), *zip(*values.values(), strict=True)]


def state(folder):
    return jn.load(f"{folder}/model.safetensors", raw=True).state_dict()


def exported(folder):
    jitnet("export", folder, "model.onnx")
    return onnxruntime.InferenceSession("model.onnx")


def test_it_follows_a_threshold_and_a_large_category_and_says_what_matters():
    rng = np.random.default_rng(0)
    x, idle, town, effects = (
        rng.lognormal(size=1500),
        rng.normal(size=1500),
        rng.integers(150, size=1500),
        rng.normal(size=150),
    )
    y = 4 * (x > 1.3) + effects[town] + rng.normal(0, 0.1, 1500)
    said = train(
        columns(x=x, idle=idle, town=[f"t{each}" for each in town], y=y), "--target", "y", "--epochs", 20
    ).stderr
    figures = metrics("run")
    assert "in 6 folds" in said
    assert "no better" not in said and "gives the target away" not in said  # noqa: PT018
    assert 0.1 < figures["validation"]["rmse"] < 0.5 * figures["linear"]["rmse"] < 0.5 * figures["baseline"]["rmse"]
    assert list(figures["importance"]) == ["x", "town", "idle"]
    predictor = jn.load_predictor("run")
    values = json.loads(exported("run").get_modelmeta().custom_metadata_map["recipe"])["inputs"]["categories"][0][
        "values"
    ]
    assert len(values) > 140
    raw = np.array([[1, 0, 7], [2, np.nan, -1], [1e9, 0, 120]], np.float32)
    wanted = predictor.predict({"x": raw[:, 0], "idle": raw[:, 1], "town": [values[7], "new", values[120]]})
    np.testing.assert_allclose(exported("run").run(None, {"input": raw})[0][:, 0], wanted, atol=1e-3)
    assert y.min() - 1e-3 <= wanted.min() < wanted.max() <= y.max() + 1e-3


def test_figures_are_from_rows_that_a_model_has_not_seen():
    rng = np.random.default_rng(0)
    rows = columns(**{f"x{index}": rng.normal(size=200) for index in range(20)}, y=rng.normal(size=200))
    overfitting = ["--set", "callbacks=[]", "--set", "blend=false", "--epochs", 40]
    said = train(rows, "--target", "y", "--folds", 2, *overfitting, "--test", "data.csv").stderr
    assert metrics("run")["validation"]["r2"] < 0 < 0.2 < metrics("run")["test"]["r2"]
    assert "does no better than its baseline, always the mean" in said
    assert "does no better" in Path("run/report.html").read_text("utf-8")


def test_probabilities_come_true_as_often_as_they_say():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    chance = 1 / (1 + np.exp(1 - 2 * x))
    train(columns(x=x, y=np.where(rng.random(4000) < chance, "hit", "miss")), "--target", "y", "--epochs", 5)
    said = jn.load_predictor("run").predict_proba({"x": x})
    assert np.abs(said[:, 0] - chance).mean() < 0.025
    np.testing.assert_allclose(
        exported("run").run(["probabilities"], {"input": x[:9, None].astype("f")})[0], said[:9], atol=1e-4
    )
    assert all(word in Path("run/report.html").read_text("utf-8") for word in ("Calibration", "A linear model"))


def test_balanced_classes_without_a_signal_are_even():
    train(columns(x=[0, 1] * 1000, y=[1, 1] * 50 + [0] * 1900), "--target", "y", "--class-weight", "balanced", *BRIEFLY)
    np.testing.assert_allclose(jn.load_predictor("run").predict_proba({"x": [0, 1]}), 0.5, atol=0.1)


def test_folds_share_out_classes_and_keep_groups_whole():
    rng, rows = np.random.default_rng(0), np.arange(10, 100)
    labels, groups = np.arange(100) % 10 == 0, np.arange(100) // 7
    for folds in (by_label := folds_of(rows, 3, rng, labels, None), by_group := folds_of(rows, 3, rng, labels, groups)):
        assert sorted(np.concatenate(folds)) == list(rows)
    assert [labels[fold].sum() for fold in by_label] == [3, 3, 3]
    assert sum(len(set(groups[fold])) for fold in by_group) == len(set(groups[rows]))
    data = prepared([NAMES, *sales()], target="price", validation=0.25)
    assert sorted(np.concatenate(data.folds)) == sorted(set(range(200)) - set(data.split[1]))


def test_a_run_goes_on_from_any_fold_and_its_config_repeats_it(monkeypatch):
    arguments, fit = ["--target", "grade", "--epochs", 4, "--folds", 3], fits.Fits.fit
    train([NAMES, *sales()], *arguments, out="whole")

    def stopping(self, *given, **options):
        if len(self.histories) == 2:
            raise KeyboardInterrupt
        fit(self, *given, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fits.Fits, "fit", stopping)
        jitnet("train", "--data", "data.csv", *arguments, "--out", "stopped", code=130)
    assert jitnet("train", "--resume", "--out", "stopped").stderr.count("Resuming") == 2
    jitnet("train", "whole/config.yaml", "--out", "again")
    for folder in ("stopped", "again"):
        assert_same_state(state(folder), state("whole"))
        assert metrics(folder) == metrics("whole")
    train([NAMES, *sales()], "--target", "grade", "--quick", "--epochs", 1, "--overwrite", out="whole")
    assert [path.name for path in Path("whole").glob("checkpoint*")] == ["checkpoint.safetensors"]


def test_a_time_limit_shortens_the_run_and_still_gives_a_model():
    said = train([NAMES, *sales()], "--target", "price", "--time-limit", 1e-3).stderr
    assert "The time limit leaves 1 of the 6 folds" in said
    assert yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))["epochs"] == 1
    assert len(predictions("run", "data.csv")) == 200


def test_a_column_that_gives_the_target_away_is_named():
    rows = [[*NAMES, "tax"], *([*row, float(row[6]) ** 0.5] for row in sales())]
    said = train(rows, "--target", "price", "--quick", "--epochs", 1).stderr
    assert said.count("gives the target away") == 1
    assert "'tax' alone" in said
    assert "add --forecast" in said


@pytest.mark.parametrize("recipe", [BRIEFLY, ("--quick",)])
def test_odd_cells_are_counted_and_their_answers_bounded(recipe):
    rng = np.random.default_rng(0)
    age, member = rng.integers(20, 60, 200), rng.random(200) < 0.5
    rate = np.where(member, 0.1 + 0.2, 0.3)
    said = train(columns(age=age, member=member, rate=rate, y=age + 30.5 * member), "--target", "y", *recipe).stderr
    assert "rate (constant)" in said
    new = columns(age=[40, 40, 40, 40, 40, "", 9999], member=["TRUE", "1", "yes", "no", "maybe", "0", "no"])
    result = jitnet("predict", "run", write("new.csv", new))
    made = [float(line) for line in result.stdout.split()[1:]]
    assert made[0] == made[1] == made[2] > made[3] + 20
    assert made[-1] < 130
    assert result.stderr.splitlines() == [
        "Cells that are far outside the training range: 1 in age",
        "Cells that are missing: 1 in age",
        "Cells that are unseen or rare in training: 1 in member",
    ]


def test_onnx_tells_unix_times_apart():
    stamps = 1_700_000_000 + np.random.default_rng(0).integers(600, size=100)
    train(columns(stamp=stamps, y=stamps % 1000 / 6), "--target", "y", "--quick", "--epochs", 5)
    (made,) = exported("run").run(None, {"input": stamps[:, None].astype(float)})
    np.testing.assert_allclose(made[:, 0], jn.load_predictor("run").predict({"stamp": stamps}), atol=1e-3)


@pytest.mark.parametrize("width", [5, 80])
def test_the_linear_models_are_scikit_learns(width):
    from sklearn.linear_model import LogisticRegression, Ridge

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, width)), rng.normal(size=(60, 2))
    weights, _ = linear.ridge(x, y, np.zeros(60, bool))
    penalty = linear._PENALTIES[len(linear._PENALTIES) // 2] * np.square(x).sum(0).mean()
    np.testing.assert_allclose(weights, Ridge(penalty, fit_intercept=False).fit(x, y).coef_.T, atol=1e-8)
    labels = (x[:, :3] + rng.normal(size=(60, 3))).argmax(1)
    wanted = LogisticRegression(fit_intercept=False, tol=1e-8).fit(x, labels).coef_.T
    np.testing.assert_allclose(linear.logistic(x, labels, 3), wanted, atol=5e-3)
