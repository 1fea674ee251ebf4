"""Files with loops, segments and fixed networks open with the same results."""

import json

import numpy as np

import jitnet as jn
from tests.formats.make_version_1 import SIGNAL
from tests.formats.make_version_1_graphs import digest
from tests.formats.make_version_1_loops import FOLDER, SEQUENCES

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def test_the_new_operations():
    outputs = jn.load(FOLDER / "new_operations.safetensors").predict(SEQUENCES)
    np.testing.assert_allclose(digest(outputs), EXPECTED["new operations"], 1e-4)


def test_rtrl_on_a_users_cell_goes_on():
    learner = jn.OnlineLearner.load(FOLDER / "learner.safetensors")
    np.testing.assert_allclose(learner.run(SIGNAL[20:-1], SIGNAL[21:])[-3:], EXPECTED["learner"], 1e-8)
