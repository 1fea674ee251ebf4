"""How the files in version_1/ were made. They are never made again: every later jitnet must open them as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
from jitnet.benchmarks.cases import _small_pieces

import jitnet as jn
from jitnet.layers.specs import as_layer
from tests.cli.support import NAMES, jitnet, sales, write
from tests.support import randomize

FOLDER = Path(__file__).with_name("version_1")
NEW_ROWS = [dict(zip(NAMES, row, strict=True)) for row in sales(4, seed=1)]
PIXELS = np.arange(160, dtype=np.uint8).reshape(10, 4, 4, 1)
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


def inputs_for(net):
    return [np.sin(np.arange(2.0 * np.prod(shape))).reshape(2, *shape) ** 2 for shape in net.input_shape]


def graph_of_every_layer():
    """Each kind of layer, on an input of its own."""
    pieces = [(piece.layers, piece.shape[1:], piece.inputs) for piece in _small_pieces().values()]
    pieces += [
        (["flatten", {"type": "reshape", "shape": [-1, 2]}], (2, 2), 1),
        ([{"type": "dense", "units": 2, "init": "he_normal", "activation": {"type": "elu", "alpha": 2}}], (2,), 1),
        (
            [{"type": "sequential", "input_shape": [2], "layers": [{"type": "dense", "units": 2}, {"reuse": "0"}]}],
            (2,),
            1,
        ),
    ]
    inputs, outputs = [], []
    for specs, shape, count in pieces:
        node = [jn.Input(shape) for _ in range(count)]
        inputs += node
        for spec in specs:
            node = as_layer(spec)(node)
        outputs.append(node)
    net = jn.Graph(inputs, outputs, seed=0)
    randomize(net, np.random.default_rng(0))
    return net


def answers_of_every_layer(net):
    given = zip(inputs_for(net), net._internals.index_limits, strict=True)
    outputs = net.predict([np.floor(x * limit) if limit else x for x, limit in given])
    return [float(np.vdot(output, np.cos(np.arange(output.size)))) for output in outputs]


def learner_with_every_optimizer():
    optimizers = [
        jn.SGD(jn.StepDecay(0.1, 4, 0.5), 0.5, nesterov=True),
        jn.Adagrad(jn.MultiStepDecay(0.1, [12], 0.5), lr_decay=0.1),
        jn.Adadelta(jn.ExponentialDecay(1, 0.9)),
        jn.RMSprop(jn.TimeBasedDecay(0.01, 0.1)),
        jn.RMSprop(0.01, momentum=0.5, centered=True),
        jn.Adam(jn.PolynomialDecay(0.01, 30), amsgrad=True),
        jn.AdamW(jn.CosineDecay(0.01, 30, warmup=2)),
        jn.Adamax(jn.OneCycle(0.01, 30)),
        jn.NAdam(l1=0.01),
        jn.Rprop(),
    ]
    net = jn.Sequential([*(jn.Dense(2) for _ in optimizers), jn.Dense(1)], 1, seed=0, dtype="float64")
    optimizer = jn.SGD(0.01, clip_norm=1, per_layer=dict(enumerate(optimizers)))
    return jn.OnlineLearner(net, jn.Huber(0.5), optimizer, update_every=3)


def _keep_run(name, scratch, *arguments):
    jitnet("train", *arguments, "--epochs", 3, "--out", scratch / name)
    (FOLDER / f"{name}.safetensors").write_bytes((scratch / name / "model.safetensors").read_bytes())
    return jn.load_predictor(scratch / name)


def make_the_wide_ones(scratch):
    net = graph_of_every_layer()
    net.save(FOLDER / "every_layer.safetensors")
    expected = {"every layer": answers_of_every_layer(net)}

    learner = learner_with_every_optimizer()
    learner.run(SIGNAL[:20], SIGNAL[1:21])
    learner.save(FOLDER / "every_optimizer.safetensors")
    expected["every optimizer"] = learner.run(SIGNAL[20:-1], SIGNAL[21:])[-3:].tolist()

    table = ["--data", write(scratch / "sales.csv", [NAMES, *sales()]), "--target", "price"]
    series = _keep_run("series", scratch, *table, "--window", 2, "--group", "country", "--set", "model.0.units=2")
    expected["series"] = series.predict(NEW_ROWS)[1:].tolist()

    np.savez(scratch / "images.npz", x=PIXELS, y=["dark", "light"] * 5)
    model = "model=[flatten, {type: dense, units: 2}]"
    images = _keep_run(
        "images", scratch, "--data", scratch / "images.npz", "--set", model, "--set", "augment={shift: 1}"
    )
    expected["images"] = images.predict_proba(PIXELS[:2]).tolist()
    return expected


def keep_a_run_to_resume(scratch):
    (FOLDER / "run").mkdir()
    shutil.copy(scratch / "series/checkpoint.safetensors", FOLDER / "run")
    config = (scratch / "series/config.yaml").read_text().replace(str(scratch / "sales.csv"), "../sales.csv")
    (FOLDER / "run/config.yaml").write_text(config)


def main(scratch):
    from jitnet.training import checkpoint

    FOLDER.mkdir()
    expected = make_the_wide_ones(scratch)
    keep_a_run_to_resume(scratch)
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
