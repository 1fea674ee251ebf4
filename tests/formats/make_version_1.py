"""How the files in version_1/ were made. They are never made again: every later jitnet must open them as they are."""

import json
from pathlib import Path

import numpy as np

import jitnet as jn
from tests.cli.support import NAMES, jitnet, sales, write

FOLDER = Path(__file__).with_name("version_1")
NEW_ROWS = [dict(zip(NAMES, row, strict=True)) for row in sales(4, seed=1)]
SIGNAL = np.sin(np.arange(40.0) / 3)


class StopAtStep(jn.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, run):
        if run.step == self.step:
            raise KeyboardInterrupt


def fit(checkpoint, stop_at=None):

    x = np.sin(np.arange(120.0)).reshape(40, 3)
    net = jn.Sequential([jn.Dense(4), jn.BatchNorm(), jn.Tanh(), jn.Dense(2)], 3, seed=0, dtype="float64")
    callbacks = [jn.EarlyStopping(9), StopAtStep(stop_at)]
    options = {"epochs": 4, "batch_size": 8, "shuffle": False, "validation": np.arange(8), "progress": False}
    jn.Trainer(net, optimizer=jn.Adam(jn.OneCycle(0.1))).fit(
        x, x[:, 0] > 0, callbacks=callbacks, checkpoint=checkpoint, resume=True, **options
    )
    return net.predict(x[:3])


def main(scratch):
    from jitnet.training import checkpoint

    FOLDER.mkdir()
    expected = {}
    for target in ("price", "grade"):
        small = ["--set", "model.0.units=4", "--set", "model.1.units=4", "--epochs", 30]
        jitnet(
            "train",
            "--data",
            write(scratch / "sales.csv", [NAMES, *sales()]),
            "--target",
            target,
            "--out",
            scratch / target,
            *small,
        )
        (FOLDER / f"{target}.safetensors").write_bytes((scratch / target / "model.safetensors").read_bytes())
        predictor = jn.load_predictor(scratch / target)
        expected[target] = (predictor.predict_proba if predictor.classes else predictor.predict)(NEW_ROWS).tolist()
    config = (scratch / "grade/config.yaml").read_text().replace(str(scratch / "sales.csv"), "sales.csv")
    (FOLDER / "config.yaml").write_text(config)

    checkpoint._LEAST_SECONDS = checkpoint._SECONDS_FOR_EACH_SAVING = 0
    expected["checkpoint"] = fit(scratch / "whole").tolist()
    try:
        fit(FOLDER / "checkpoint.safetensors", stop_at=6)
    except KeyboardInterrupt:
        layers = [jn.LRU(2, return_sequences=True), jn.LSTM(2), jn.Dense(1)]
    learner = jn.OnlineLearner(jn.Sequential(layers, (None, 1), seed=0, dtype="float64"), "mse", jn.Adam(0.05), delay=1)
    learner.run(SIGNAL[:20], SIGNAL[:20])
    learner.save(FOLDER / "learner.safetensors")
    expected["learner"] = learner.run(SIGNAL[20:], SIGNAL[20:])[-3:].tolist()
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
