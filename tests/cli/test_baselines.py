"""A skewed target's scale, and the blend that loses to no baseline."""

import numpy as np
import pytest

import jitnet as jn
from tests.cli.support import jitnet, metrics
from tests.cli.test_averaging import BRIEFLY, columns, exported
from tests.cli.test_table_split import DAYS, noise
from tests.cli.test_tables import prepared, train


def costs(seed, rows=500):
    """Its logarithm is not linear in the inputs, and the noise alone gives a median error of 13%."""
    rng = np.random.default_rng(seed)
    x = noise(rng, rows, 3)
    return x, np.exp(5 + 1.5 * x["x0"] + np.abs(2 * x["x1"]) + rng.normal(0, 0.2, rows))


def assert_onnx_agrees(x, name="output"):
    predictor, given = jn.load_predictor("run"), np.array([*x.values()], np.float32).T
    wanted = predictor.predict_proba(x) if predictor.classes else predictor.predict(x)[:, None]
    np.testing.assert_allclose(exported("run").run([name], {"input": given})[0], wanted, 1e-4, 1e-4)


def assert_loses_to_no_baseline():
    found = metrics("run")
    for baseline in (found["baseline"], found["linear"]):
        assert found["validation"].get("rmse", 0) <= baseline.get("rmse", 0)
        assert found["validation"].get("accuracy", 0) >= baseline.get("accuracy", 0)


@pytest.mark.parametrize(("options", "shift"), [(BRIEFLY, 0), (("--quick",), 5)])
def test_a_skewed_target_is_learned_as_logarithms(options, shift):
    (x, y), (new, true) = costs(0), costs(1, 200)
    said = train(columns(**x, y=np.maximum(y - shift, 0)), "--target", "y", *options).stderr
    assert "learns the logarithm of y" in said
    assert np.median(np.abs((jn.load_predictor("run").predict(new) + shift) / true - 1)) < 0.25
    assert_onnx_agrees(new)


def test_logarithms_still_give_the_mean():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=3000)
    y = np.exp(2 * x + rng.normal(size=3000))
    assert "logarithm" in train(columns(x=x, y=y), "--target", "y", "--quick", "--epochs", 3).stderr
    np.testing.assert_allclose(jn.load_predictor("run").predict({"x": [0, 1]}), np.exp([0.5, 2.5]), 0.15)


def test_other_targets_and_losses_keep_their_scale():
    (x, y), rng = costs(0), np.random.default_rng(0)
    size = rng.lognormal(size=500)
    for rows, options in [
        (columns(size=size, y=10 + 3 * size + rng.normal(size=500)), {}),
        (columns(**x, y=y * (rng.random(500) < 0.3)), {}),
        (columns(**x, y=y), {"loss": "mae"}),
        (columns(**x, y=y), {"target_scale": "linear"}),
    ]:
        assert prepared(rows, target="y", **options).recipe.target.logarithm is None
    assert prepared(columns(**x, y=x["x0"]), target="y", target_scale="log").recipe.target.logarithm.offset > 0
    arguments = ["--data", "data.csv", "--target", "y", "--task", "classification", "--set", "target_scale=log"]
    prepared(columns(**x, y=y > 300), target="y")
    assert "is for regression" in jitnet("train", *arguments, code=1).stderr


def test_populations_follow_those_of_the_years_before():
    rng = np.random.default_rng(0)
    size = np.exp(rng.normal(15, 2.5, 250))
    x = {f"in{year}": (size := size * rng.normal(1.01, 0.003, 250)).round() for year in range(4)}
    said = train(columns(**x, y=(size * 1.01).round()), "--target", "y", *BRIEFLY).stderr
    assert "Blend: 100% a linear model" in said
    assert metrics("run")["validation"]["r2"] > 0.999
    assert_loses_to_no_baseline()
    assert_onnx_agrees(x)


def test_a_trend_goes_on_beyond_the_training_targets():
    y = np.arange(300) + np.random.default_rng(0).normal(0, 3, 300)
    assert "may leave" in train(columns(day=DAYS, y=y), "--target", "y", *BRIEFLY).stderr
    assert_loses_to_no_baseline()
    assert jn.load_predictor("run").predict({"day": [str(DAYS[-1] + 50)]}) == pytest.approx(349, abs=10)


@pytest.mark.parametrize("kind", ["noise", "rare noise", "plane"])
def test_the_default_loses_to_no_baseline(kind):
    rng = np.random.default_rng(1)
    x = noise(rng, 200, 12)
    y = {"noise": rng.normal(size=200), "rare noise": rng.random(200) < 0.1, "plane": sum(x.values()) > 0}[kind]
    assert "Blend: " in train(columns(**x, y=y), "--target", "y", *BRIEFLY).stderr
    assert_loses_to_no_baseline()
    assert_onnx_agrees(x, "output" if kind == "noise" else "probabilities")
