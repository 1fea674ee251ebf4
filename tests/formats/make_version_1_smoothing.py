"""How `version_1_smoothing/` was made. Never run it again: the files must stay as that release wrote them."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.cli.support import jitnet, write

FOLDER = Path(__file__).with_name("version_1_smoothing")

if __name__ == "__main__":
    FOLDER.mkdir()
    steps = np.arange(40)
    sales = 50 + steps + 10 * np.sin(steps * np.pi / 6) + np.random.default_rng(0).normal(size=40)
    data = write(
        FOLDER / "sales.csv", [["month", "sales"], *zip(np.datetime64("2020-01") + steps, sales.round(1), strict=True)]
    )
    with tempfile.TemporaryDirectory() as run, contextlib.chdir(FOLDER):
        jitnet("train", "--data", "sales.csv", "--target", "sales", "--forecast", 3, "--out", run, "--overwrite")
        shutil.copy(Path(run, "model.safetensors"), FOLDER)
    (FOLDER / "expected.csv").write_text(jitnet("predict", FOLDER / "model.safetensors", data).stdout)
