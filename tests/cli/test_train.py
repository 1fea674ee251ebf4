import csv
from pathlib import Path

import pytest

import jitnet as jn
from tests.cli.support import jitnet, metrics
from tests.data.idx_files import write_folder
from tests.support import assert_same_state

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "model: [flatten, {type: dense, units: 10}]\nepochs: 1\nlr: 1e-2\n"


def test_with_no_arguments_it_learns_the_digits():
    result, figures = jitnet("train"), metrics("runs/digits")
    assert (figures["task"], figures["rows"]) == ("classification", 1797)
    assert figures["validation"]["accuracy"] >= 0.97
    assert result.stdout.startswith("validation: loss")
    assert "Epoch 11/20" in result.stderr
    with open("runs/digits/history.csv") as file:
        assert min(float(row["val_loss"]) for row in csv.DictReader(file)) == pytest.approx(
            figures["validation"]["loss"]
        )
    x, y = jn.load_digits()
    assert (jn.load("runs/digits/model.safetensors").predict(x).argmax(1) == y).mean() > 0.99


def test_the_example_on_idx_files_and_its_run_again(tmp_path):
    x, y = write_folder(tmp_path / "images")["t10k"]
    jitnet(
        "train", EXAMPLES / "fashion_cnn.yaml", "--data", "images", "--batch-size", 16, "--seed", 3, "--out", "first"
    )
    net = jn.load("first/model.safetensors")
    assert metrics("first")["test"] == pytest.approx(jn.Trainer(net).evaluate(x, y))
    assert (metrics("first")["rows"], metrics("first")["test"]["accuracy"]) == (120, 1)
    jitnet("train", "first/config.yaml", "--out", "second")
    assert_same_state(jn.load("second/model.safetensors").state_dict(), net.state_dict())


def test_a_config_can_name_the_whole_library():
    config = """
model:
  type: graph
  layers:
    - {type: conv2d, filters: 4, kernel_size: 3, padding: same, activation: {type: elu, alpha: 0.5}, name: stem}
    - {type: max_pool2d, size: 2, name: pool}
    - {type: conv2d, filters: 4, kernel_size: 1, name: mix}
    - {reuse: mix}
    - {type: max_unpool2d, pool: pool, name: back}
    - {type: add, from: [stem, back]}
    - flatten
    - {type: dense, units: 10, name: head}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: adamw, clip_norm: 1, per_layer: {head: 1e-2, stem: {type: sgd, lr: 0.1, momentum: 0.9}}}
schedule: {type: cosine, warmup: 1, unit: epochs}
callbacks: [{type: early_stopping, patience: 2}]
metrics: [accuracy, f1, confusion_matrix]
class_weight: balanced
epochs: 3
"""
    jitnet("train", config=config)
    figures = metrics("runs/digits")["validation"]
    assert figures["f1"] > 0.8
    assert sum(map(sum, figures["confusion_matrix"])) == 359


def test_an_earlier_run_is_never_overwritten_unasked():
    jitnet("train", config=SMALL)
    before = metrics("runs/digits")
    assert "runs/digits-2" in jitnet("train", "--seed", 1, config=SMALL).stdout
    assert "--overwrite" in jitnet("train", "--seed", 1, "--out", "runs/digits", config=SMALL, code=1).stderr
    assert metrics("runs/digits") == before
    jitnet("train", "--seed", 1, "--out", "runs/digits", "--overwrite", config=SMALL)
    assert metrics("runs/digits") == metrics("runs/digits-2") != before


@pytest.mark.parametrize("saved", [SMALL.encode("utf-8-sig"), SMALL.replace("\n", "\r\n"), SMALL.encode("utf-16")])
def test_a_config_as_windows_saves_it(saved):
    assert (
        jitnet("train", "--out", "a", config=saved).stdout[:-2]
        == jitnet("train", "--out", "b", config=SMALL).stdout[:-2]
    )


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("epoch: 3", [], "unknown key 'epoch'. Did you mean 'epochs'?"),
        ("epochs: many", [], "config.yaml: epochs should be a valid integer, got 'many'"),
        ("epochs: 1\nepochs: 2", [], "line 2: 'epochs' is given twice"),
        ("model:\n\t- flatten", [], "line 2"),
        ("- flatten", [], "holds a list"),
        ("# caf\xe9\nepochs: 1".encode("latin-1"), [], "not UTF-8"),
        (
            "model: [flatten, {type: dens}]",
            [],
            "model: layers[1]: There is no layer named 'dens'. Did you mean 'dense'",
        ),
        ("model: [flatten, {type: dense, units: 5}]", [], "10 classes"),
        ("model: [flatten, {type: conv2d, filters: 2, kernel_size: 3}]", [], "Layer '1', Conv2D(2, 3), cannot take"),
        ("optimizer: {type: adam, lr: 0.1}", [], "at the top level"),
        ("optimizer: adamm", [], "Did you mean"),
        ("schedule: {type: step}", [], "missing a required argument: 'every'"),
        (None, ["--epochs", 0], "--epochs should be greater than or equal to 1, got 0"),
        (None, ["--data", "absent"], "absent: No such file or directory"),
        (None, ["--data", "."], "is not a data set. A folder must hold"),
        (None, ["--target", "price"], "Name yours with --data"),
        (None, ["--resume", "--out", "mistyped"], "no run to resume in mistyped"),
        (None, ["--device", "tpu"], "device cannot be 'tpu'"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(config, arguments, message):
    result = jitnet("train", *arguments, config=config, code=1)
    assert message in result.stderr
    assert not result.stdout
    assert not Path("runs").exists()


def test_info():
    output = jitnet("info").stdout
    assert all(fact in output for fact in (jn.__version__, "vector width", "threading layer", "cache folder"))
