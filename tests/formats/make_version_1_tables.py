"""How the runs in version_1_random_folds/ and version_1_blends/ were made. They are never made again.

Their table has copies, an ID, a time order, a stand-in and a skewed target. The first folder is from a release that
heeded none of those, and the second from one that heeds them all.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import jitnet as jn
from tests.cli.support import jitnet, write

FOLDERS = [Path(__file__).with_name(name) for name in ("version_1_random_folds", "version_1_blends")]
RUNS = {
    "cost": ["--folds", 2, "--drop", "outcome", "--set", "model={type: tabular, units: 4, pieces: 4}"],
    "outcome": ["--drop", "cost", "--set", "model.0.units=4", "--set", "model.1.units=4"],
}


def visits(path):
    rng, rows = np.random.default_rng(0), []
    outcomes = rng.choice(["ill", "well"], 30)
    for index in range(120):
        day, patient, dose = np.datetime64("2024-01-01") + index, index // 4, round(rng.normal(), 2)
        cost, pulse = round(np.exp(5 + 2 * dose + rng.normal(0, 0.1)), 2), rng.integers(60, 90) if index % 11 else -9999
        rows += [[day, patient, dose, pulse, cost, outcomes[patient]]] * (1 if index % 5 else 2)
    return write(path, [["day", "patient_id", "dose", "pulse", "cost", "outcome"], *rows])


def answers(run, data):
    predictor = jn.load_predictor(run)
    return (predictor.predict_proba if predictor.classes else predictor.predict)(data)[:4]


def main(folder, scratch):
    folder.mkdir()
    data, expected = visits(scratch / "visits.csv"), {}
    for name, options in RUNS.items():
        jitnet("train", "--data", data, "--target", name, *options, "--epochs", 3, "--out", scratch / name)
        expected[name] = answers(scratch / name, data).tolist()
        shutil.copytree(scratch / name, folder / name, ignore=shutil.ignore_patterns("*.html", "*.csv", "*.json", ".*"))
        config = folder / name / "config.yaml"
        config.write_text(config.read_text().replace(str(data), "../visits.csv"))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
