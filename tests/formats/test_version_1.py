"""Files of format version 1 open with the same results."""

import json
import shutil

import numpy as np

import jitnet as jn
from tests.cli.support import NAMES, jitnet, metrics, sales, write
from tests.formats.make_version_1 import FOLDER, NEW_ROWS, PIXELS, SIGNAL, answers_of_every_layer, fit

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_models_with_preprocessing():
    np.testing.assert_allclose(
        jn.load_predictor(FOLDER / "price.safetensors").predict(NEW_ROWS), EXPECTED["price"], 1e-5
    )
    grades = jn.load_predictor(FOLDER / "grade.safetensors")
    assert grades.classes == ["high", "low"]
    np.testing.assert_allclose(grades.predict_proba(NEW_ROWS), EXPECTED["grade"], atol=1e-5)


def test_models_of_a_time_series_and_of_images():
    series, images = (jn.load_predictor(FOLDER / f"{name}.safetensors") for name in ("series", "images"))
    np.testing.assert_allclose(series.predict(NEW_ROWS)[1:], EXPECTED["series"], 1e-5)
    np.testing.assert_allclose(images.predict_proba(PIXELS[:2]), EXPECTED["images"], atol=1e-5)


def test_every_layer():
    answers = answers_of_every_layer(jn.load(FOLDER / "every_layer.safetensors"))
    np.testing.assert_allclose(answers, EXPECTED["every layer"], 1e-4, 1e-4)


def test_every_optimizer_and_schedule_goes_on():
    learner = jn.OnlineLearner.load(FOLDER / "every_optimizer.safetensors")
    np.testing.assert_allclose(learner.run(SIGNAL[20:-1], SIGNAL[21:])[-3:], EXPECTED["every optimizer"], 1e-8)


def test_a_checkpoint_from_the_middle_of_an_epoch(tmp_path):
    np.testing.assert_allclose(
        fit(shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)), EXPECTED["checkpoint"], 1e-6
    )


def test_a_learner_in_mid_stream():
    learner = jn.OnlineLearner.load(FOLDER / "learner.safetensors")
    np.testing.assert_allclose(learner.run(SIGNAL[20:], SIGNAL[20:])[-3:], EXPECTED["learner"], 1e-8)


def test_a_config(tmp_path):
    write(tmp_path / "sales.csv", [NAMES, *sales()])
    jitnet("train", shutil.copy(FOLDER / "config.yaml", tmp_path), "--out", tmp_path / "run")
    assert metrics(tmp_path / "run")["rows"] == 200


def test_a_run_folder_goes_on(tmp_path):
    write(tmp_path / "sales.csv", [NAMES, *sales()])
    run = shutil.copytree(FOLDER / "run", tmp_path / "run")
    assert "Resuming after" in jitnet("train", "--resume", "--out", run).stderr
    np.testing.assert_allclose(jn.load_predictor(run).predict(NEW_ROWS)[1:], EXPECTED["series"], 1e-5)
