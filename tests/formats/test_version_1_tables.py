"""A run of a table goes on with the split, the scale and the inputs that it began with."""

import json
import shutil

import numpy as np
import pytest

from tests.cli.support import jitnet
from tests.formats.make_version_1_tables import FOLDERS, RUNS, answers, visits


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_predicts_and_resumes(folder, name, tmp_path):
    data, run = visits(tmp_path / "visits.csv"), shutil.copytree(folder / name, tmp_path / name)
    expected = json.loads((folder / "expected.json").read_text())[name]
    np.testing.assert_allclose(answers(run, data), expected, 1e-5)
    for _ in range(2):  # the second time from the files that the first has written
        assert "Resuming after" in jitnet("train", "--resume", "--out", run).stderr
        np.testing.assert_allclose(answers(run, data), expected, 1e-4)
