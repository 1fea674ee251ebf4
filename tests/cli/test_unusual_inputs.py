"""Inputs unlike those of training are reported or refused."""

import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jitnet as jn
from jitnet.sklearn import JitnetTableRegressor
from tests.cli.support import NAMES, jitnet, sales, write
from tests.cli.test_tables import train

SAID = [
    "Cells that are far outside the training range: 1 in size",
    "Cells that are unseen or rare in training: 1 in shop",
]


def warned(call, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*arguments)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


def test_python_is_told_of_clamped_and_unseen_cells():
    train([NAMES, *sales()], "--target", "grade", "--quick", "--epochs", 1)
    predictor, frame = jn.load_predictor("run"), pd.read_csv("data.csv")
    estimator = JitnetTableRegressor(quick=True, epochs=1).fit(frame, np.arange(200) % 7)
    odd = frame.copy()
    odd.loc[3, "size"], odd.loc[5, "shop"] = 5000, "west"
    for call in (predictor.predict, predictor.predict_proba, predictor.evaluate, estimator.predict):
        assert warned(call, odd) == SAID
        assert warned(call, frame) == []  # although some weights are missing
    odd.to_csv("odd.csv", index=False)
    assert set(SAID) < set(jitnet("evaluate", "run", "odd.csv").stderr.splitlines())


def test_a_forecast_tells_of_unseen_cells():
    rows = [[day, "sun" if day % 3 else "rain", 5 + day % 3] for day in range(63)]
    options = ["--target", "sold", "--forecast", 1, "--known", "sky", "--epochs", 1]
    train([["step", "sky", "sold"], *rows], *options)
    new = write("new.csv", [["step", "sky", "sold"], *rows[:-1], [62, "hail", 7], [63, "sun", ""]])
    assert warned(jn.load_predictor("run").forecast, new) == ["Cells that are unseen or rare in training: 1 in sky"]


def test_pixels_are_never_scaled_twice():
    pixels = np.random.default_rng(0).integers(256, size=(20, 4, 4, 1), dtype=np.uint8)
    np.savez("images.npz", x=pixels, y=np.arange(20) % 2)
    arguments = ["--data", "images.npz", "--set", "model=[flatten, {type: dense, units: 2}]", "--epochs", 1]
    jitnet("train", *arguments, "--out", "run")
    predictor, scaled = jn.load_predictor("run"), pixels / np.float32(255)
    for given in (scaled, scaled.tolist(), 1.05 * scaled, 2 * scaled - 1, (scaled - 0.13) / 0.3):
        with pytest.raises(jn.DataError, match=r"scaled already.* takes 0 to 255"):
            predictor.predict(given)
    np.savez("scaled.npz", x=scaled, y=np.arange(20) % 2)
    for command in (["predict", "run"], ["evaluate", "run"], ["train", *arguments, "--test"]):
        assert "scaled already" in jitnet(*command, "scaled.npz", code=1).stderr

    wanted = predictor.predict_proba(pixels)
    np.testing.assert_allclose(predictor.predict_proba(pixels.astype(float)), wanted, atol=1e-6)
    np.testing.assert_allclose(predictor.predict_proba(Image.fromarray(scaled[0, ..., 0])), wanted[:1], atol=1e-6)
    assert len(predictor.predict(pixels // 255)) == len(predictor.predict(0.0 * pixels)) == 20
