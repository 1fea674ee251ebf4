"""The benchmarks run, and their checks can fail. Nothing here asserts a speed."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from jitnet.benchmarks import pieces, training
from jitnet.benchmarks.catalogue import PIECES
from jitnet.benchmarks.machine import is_installed
from jitnet.cli.main import main

import jitnet as jn
from jitnet.layers.base import LAYERS


def bench(tmp_path, *arguments):
    result = CliRunner().invoke(main, ["bench", *arguments, "--rounds", "2", "--json", str(tmp_path / "out.json")])
    assert result.exit_code == 0, result.output
    return result.stdout, json.loads((tmp_path / "out.json").read_text())


def test_training_beside_each_installed_rival(tmp_path):
    table, results = bench(tmp_path, "--only", "tabular")
    (result,) = results["workloads"].values()
    medians = {name: engine["step_ms"]["median"] for name, engine in result["engines"].items()}
    assert ("PyTorch" in medians, "JAX" in medians) == (is_installed("torch"), is_installed("jax", "optax"))
    ours = medians.pop("jitnet")
    assert result["speedup"] == (min(medians.values()) / ours if medians else None)
    assert "| tabular" in table


def test_layers(tmp_path):
    table, results = bench(tmp_path, "layers", "--only", "conv_transpose1d", "--only", "adagrad")
    assert list(results["pieces"]) == ["conv_transpose1d", "adagrad step"]
    assert all(("PyTorch" in each) == is_installed("torch") for each in results["pieces"].values())
    assert "| adagrad step" in table


def test_online_learning_beside_numpy(tmp_path):
    table, results = bench(tmp_path, "online", "--memory-steps", "100")
    assert [list(each["step_us"]) for each in results["cells"].values()] == [["jitnet", "NumPy"]] * 2
    assert len(results["memory"]["resident_bytes"]) == 11
    assert "| lstm" in table


def test_the_estimators_beside_scikit_learn(tmp_path):
    table, results = bench(tmp_path, "sklearn", "--only", "regress")
    assert [list(each["fit_ms"]) for each in results["tasks"].values()] == [["jitnet", "scikit-learn"]] * 2
    assert "| regress, float32" in table


def test_every_layer_that_computes_is_timed():
    built_in = {name for name in LAYERS.names() if LAYERS[name].__module__.startswith("jitnet.layers")}
    assert built_in - {spec["type"] for piece in PIECES.values() for spec in piece.layers} == {
        "flatten",
        "identity",
        "reshape",
    }


def test_wrong_results_are_not_timed():
    with pytest.raises(jn.StateError, match="Nothing was timed"):
        training.check_losses("A rival", [2.3, 2.2], [2.3, 2.21])
    with pytest.raises(jn.StateError, match="Nothing was timed"):
        pieces.check_agreement("A rival", [np.array([1, 2.0])], [np.array([2, 1.0])], is_random=False)


def test_an_unknown_name_lists_the_near_matches():
    assert "Did you mean 'lenet'" in CliRunner().invoke(main, ["bench", "train", "--only", "lennet"]).stderr
