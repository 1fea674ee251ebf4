"""How the files in version_1_loops/ were made. They are never made again."""

import json
from pathlib import Path

import numpy as np

import jitnet as jn
from jitnet import ops
from tests.formats.make_version_1 import SIGNAL
from tests.formats.make_version_1_graphs import digest

FOLDER = Path(__file__).with_name("version_1_loops")
SEQUENCES = np.sin(np.arange(30.0)).reshape(2, 5, 3)


def cell(x, **options):
    dense, decay = jn.Dense(3), jn.Parameter((3, 3), 0.2)
    return ops.scan(lambda h, x: (ops.tanh(dense(x) + h @ ops.sin(decay)), h), np.ones(3), x, **options)


def new_operations():
    x = jn.Input((None, 3))
    last, steps = cell(x, reverse=True)
    mean = x.mean(1)
    grown = ops.while_loop(
        lambda y: ops.norm(y, axis=1) < 9, lambda y: 2 * y + ops.dropout(mean, 0.5), last, max_steps=6
    )
    best, places = ops.top_k(steps, 2)
    segments = ops.segment_sum(best, places, 3, axis=2) * ops.segment_max(
        ops.sort(steps), ops.argsort(x) // 2, 3, axis=2
    )
    return jn.Graph(x, [jn.Sequential([jn.Dense(2)], 3, seed=1)(grown, trainable=False), segments], seed=0)


def main():
    FOLDER.mkdir()
    net = new_operations()
    net.save(FOLDER / "new_operations.safetensors")
    expected = {"new operations": digest(net.predict(SEQUENCES))}
    x = jn.Input((None, 1))
    learner = jn.OnlineLearner(jn.Graph(x, jn.Dense(1)(cell(x)[1]), seed=0, dtype="float64"), "mse", jn.Adam(0.01))
    learner.run(SIGNAL[:20], SIGNAL[1:21])
    learner.save(FOLDER / "learner.safetensors")
    expected["learner"] = learner.run(SIGNAL[20:-1], SIGNAL[21:])[-3:].tolist()
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
