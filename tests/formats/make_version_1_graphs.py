"""How the files in version_1_graphs/ were made: what version 1 has gained. They are never made again."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import jitnet as jn
from jitnet import ops
from tests.cli.support import NAMES, jitnet, sales, write
from tests.formats.make_version_1 import SIGNAL

FOLDER = Path(__file__).with_name("version_1_graphs")
TOKENS = np.arange(10).reshape(2, 5) % 7
IMAGES = np.sin(np.arange(64.0)).reshape(2, 4, 4, 2)
RUNS = {
    "tabular": ["--target", "price", "--folds", 2, "--set", "model={type: tabular, units: 4, pieces: 4}"],
    "window": ["--target", "price", "--window", 3, "--set", "model.0.units=2"],
    "forecast": ["--target", "price", "--forecast", 2, "--window", 4, "--set", "model.units=4"],
}


def new_layers():
    tokens, image = jn.Input((None,)), jn.Input((4, 4, 2))
    h = jn.PositionEmbedding(6)(jn.Embedding(7, 4, padding_idx=0)(tokens))
    h = jn.MultiHeadAttention(2, rotary=True)([jn.TransformerBlock(2, 3, causal=True)(h), jn.RMSNorm()(h)])
    h = ops.attention(ops.rotary(h), h, h, mask=(tokens > 0)[:, None]) * jn.Parameter(4, 0.5)
    layers = [jn.Pad(1, mode="reflect"), jn.GroupNorm(2), jn.PReLU(), jn.Upsample(mode="bilinear"), jn.InstanceNorm()]
    layers += [jn.HardSwish(), jn.AdaptiveAvgPool(5), jn.GELUTanh(), jn.ChannelDropout(0.5), jn.AdaptiveMaxPool(2)]
    y = image
    for layer in (*layers, jn.ReLU6(), jn.GlobalMaxPool()):
        y = layer(y)
    return jn.Graph([tokens, image], [jn.Unembedding()(h), y], seed=0)


def digest(outputs):
    return [float(np.vdot(each, np.cos(np.arange(each.size)))) for each in outputs]


def main(scratch):
    FOLDER.mkdir()
    net = new_layers()
    net.save(FOLDER / "new_layers.safetensors")
    expected = {"new layers": digest(net.predict([TOKENS, IMAGES]))}
    net = jn.Sequential([jn.Dense(3), jn.Dense(1)], 1, seed=0, dtype="float64")
    learner = jn.OnlineLearner(net, jn.Pinball(0.3), jn.Muon(0.05, ema=0.9))
    learner.run(SIGNAL[:20], SIGNAL[1:21])
    learner.save(FOLDER / "learner.safetensors")
    expected["learner"] = learner.run(SIGNAL[20:-1], SIGNAL[21:])[-3:].tolist()
    data = write(scratch / "sales.csv", [NAMES, *sales()])
    for name, options in RUNS.items():
        jitnet("train", "--data", data, *options, "--epochs", 3, "--out", scratch / name)
        expected[name] = jn.load_predictor(scratch / name).predict(data)[-2:].tolist()
        shutil.copytree(scratch / name, FOLDER / name, ignore=shutil.ignore_patterns("*.html", "*.csv", "*.json", ".*"))
        config = FOLDER / name / "config.yaml"
        config.write_text(config.read_text().replace(str(data), "../sales.csv"))
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
