"""Files with operations, attention, averages and forecasts open with the same results."""

import json
import shutil

import numpy as np
import pytest

import jitnet as jn
from tests.cli.support import NAMES, jitnet, sales, write
from tests.formats.make_version_1 import SIGNAL
from tests.formats.make_version_1_graphs import FOLDER, IMAGES, RUNS, TOKENS, digest

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_the_new_layers():
    outputs = jn.load(FOLDER / "new_layers.safetensors").predict([TOKENS, IMAGES])
    np.testing.assert_allclose(digest(outputs), EXPECTED["new layers"], 1e-4)


def test_muon_goes_on():
    learner = jn.OnlineLearner.load(FOLDER / "learner.safetensors")
    np.testing.assert_allclose(learner.run(SIGNAL[20:-1], SIGNAL[21:])[-3:], EXPECTED["learner"], 1e-8)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_and_resumes(name, tmp_path):
    data, run = write(tmp_path / "sales.csv", [NAMES, *sales()]), shutil.copytree(FOLDER / name, tmp_path / name)
    np.testing.assert_allclose(jn.load_predictor(run).predict(data)[-2:], EXPECTED[name], 1e-5)
    assert "Resuming after" in jitnet("train", "--resume", "--out", run).stderr
    np.testing.assert_allclose(jn.load_predictor(run).predict(data)[-2:], EXPECTED[name], 1e-4)
