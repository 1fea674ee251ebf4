"""The benchmarks run, and their checks can fail. Nothing here asserts a speed."""

import contextlib
import dataclasses
import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from jitnet.benchmarks import embedding
from jitnet.benchmarks.harness import tables
from jitnet.benchmarks.harness.machine import is_installed
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import DEPTHWISE, WORKLOADS
from jitnet.benchmarks.layers import run as pieces
from jitnet.benchmarks.layers.catalogue import PIECES
from jitnet.benchmarks.train import memory, scaling, with_jitnet
from jitnet.benchmarks.train import run as training
from jitnet.benchmarks.train.shapes import random_workloads
from jitnet.benchmarks.written.workloads import RESEARCH, WRITTEN
from jitnet.cli.main import main

import jitnet as jn
from jitnet.layers.base import LAYERS
from tests.cli.support import NAMES, jitnet, sales, write
from tests.data.idx_files import idx_bytes
from tests.pretrained.models import write_bert
from tests.support import needs_torch, run_python


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(training, "_TURN_SECONDS", 0.01)
    for name in ("tabular", "lenet"):
        monkeypatch.setitem(WORKLOADS, name, dataclasses.replace(WORKLOADS[name], batches=4))


@pytest.fixture(scope="module")
def engines():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Process(module, 1)) for module in training.installed_engines().values()]


def bench(tmp_path, *arguments):
    result = CliRunner().invoke(main, ["bench", *arguments, "--rounds", "2", "--json", str(tmp_path / "out.json")])
    assert result.exit_code == 0, result.output
    return result.stdout, json.loads((tmp_path / "out.json").read_text())


def test_training_beside_each_installed_rival(tmp_path):
    table, results = bench(
        tmp_path,
        "--only",
        "tabular",
        "--also",
        "one-thread",
        "--also",
        "denormals",
        "--profile",
        "--chart",
        str(tmp_path / "chart.svg"),
    )
    (result,) = results["workloads"].values()
    medians = {name: engine["step_ms"]["median"] for name, engine in result["engines"].items()}
    assert ("PyTorch" in medians, "JAX" in medians) == (is_installed("torch"), is_installed("jax", "optax"))
    ours = medians["jitnet"]
    assert all(text in table for text in ("| tabular", "jitnet, one-thread", "jitnet, denormals", "updates.update"))
    assert result["engines"]["jitnet"]["variant"] == "fit"
    assert result["gflops"] * ours == pytest.approx(2e-6 * 32 * (2 * 32 * 64 + 3 * 64 * 64 + 3 * 64 * 10))
    products = sum(call["gflops"] * call["us"] for call in result["profile"])
    assert products == pytest.approx(1e3 * result["gflops"] * ours)
    assert ">tabular<" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("name", ["gpt", "vae", "pinn", "sparse-150k", "mobile", *RESEARCH])
def test_a_model_has_the_same_losses_in_each_engine(name, engines):
    workload = dataclasses.replace((WRITTEN | DEPTHWISE | RESEARCH)[name], batch={"vae": 32, "graph": 1}.get(name, 4))
    task, losses = (workload, workload.network().state_dict(), *workload.data(), []), []
    for engine in engines:
        losses += [engine.call("first_losses", variant, 2) for variant in engine.call("load", *task)[:1]]
    np.testing.assert_allclose(losses, [losses[0]] * len(losses), 1e-3)


@needs_torch
def test_a_loop_with_accelerate_and_without(tmp_path):
    table, results = bench(tmp_path, "accelerate", "--only", "lenet")
    times = [each["median"] for each in results["workloads"]["lenet"]["step_ms"].values()]
    assert results["geometric_mean"] == pytest.approx(times[1] / times[0])
    assert "| lenet" in table


@needs_torch
def test_a_workload_through_from_torch():
    workload, engine = WORKLOADS["lenet"], with_jitnet.Engine()
    variants = engine.load(workload, workload.network().state_dict(), *workload.data(), ["from-torch"])
    assert isinstance(engine.trainers["from-torch"].net, jn.Graph)
    np.testing.assert_allclose(*(engine.first_losses(variant, 2) for variant in variants), 1e-4)


def test_speed_against_threads(tmp_path):
    table, results = bench(tmp_path, "threads", "--only", "tabular", "--chart", str(tmp_path / "chart.svg"))
    one, two = results["workloads"]["tabular"]
    assert (one["threads"], one["speedup"], two["threads"]) == (1, 1, 2)
    assert two["speedup"] == pytest.approx(one["step_ms"]["median"] / two["step_ms"]["median"])
    assert "| tabular  | 2" in table
    assert ">in proportion<" in (tmp_path / "chart.svg").read_text()
    assert scaling.thread_counts(24) == [1, 2, 4, 8, 16, 24]


def test_the_speedup_is_over_the_fastest_rival():
    assert training.speedup({"jitnet": 2, "PyTorch": 9, "JAX": 5}) == 2.5
    assert training.speedup({"jitnet": 4, "PyTorch": 1}) == 0.25
    assert training.speedup({"jitnet": 2}) is None


def test_random_shapes_follow_their_seed():
    assert random_workloads(3) == random_workloads(3) != random_workloads(4)
    assert all(each.batch % 2 and each.multiply_adds() for seed in range(9) for each in random_workloads(seed).values())


def test_prediction_beside_onnxruntime(tmp_path):
    table, results = bench(tmp_path, "predict", "--only", "lenet")
    assert [list(each["call_us"]) for each in results["models"].values()] == [["jitnet", "onnxruntime"]] * 2
    assert "| lenet, batch 256" in table


def test_embeddings_in_both_precisions(tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.setattr(embedding, "is_installed", lambda *names: False)
    (tmp_path / "texts").write_text("the good\nthe bad zebra\n")
    table, results = bench(tmp_path, "embed", str(tmp_path / "texts"), "--model", str(write_bert(tmp_path / "bert")))
    assert results["tokens"] == 13
    assert 0.99 < results["engines"]["jitnet int8"]["cosine"]["least"] < 1
    assert "| jitnet int8" in table


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's memory")
def test_memory_and_the_race(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "ENGINES", {"jitnet": training.ENGINES["jitnet"]})
    results = memory.run(["tabular"], 1, print)
    sizes = results["workloads"]["tabular"]["jitnet"]
    assert 0 < sizes["loaded"] <= sizes["peak"]
    assert "| tabular  | jitnet" in tables.memory_table(results)
    labels = np.arange(256, dtype=np.uint8) % 2
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(idx_bytes(np.tile(255 * labels[:, None, None], (28, 28))))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    table, results = bench(tmp_path, "race", str(tmp_path))
    assert [run["accuracy"] for run in results["engines"]["jitnet"]] == [1, 1]
    assert "100.00%" in table


def test_after_warmup_a_new_model_needs_no_other_kernel(tmp_path):
    code = """
from jitnet.benchmarks.train.shapes import random_workloads
from jitnet.benchmarks.harness.workloads import DEPTHWISE, WORKLOADS
from jitnet.benchmarks.written.workloads import WRITTEN
from jitnet.cli.main import main
from jitnet.core import native
import jitnet as jn
import numpy as np

main(["warmup"], standalone_mode=False)
warm = set(native._addresses)
for workload in [*(WORKLOADS | DEPTHWISE).values(), *list(WRITTEN.values())[:-1], *random_workloads(5).values()]:
    net, (x, y) = workload.network(), workload.data()
    workload.trainer(net).fit(x[: workload.batch], y[: workload.batch], batch_size=workload.batch, progress=False)
    net.predict(x[:1]), net.predict_proba(x[:99]), net.predict(x[:1], precision="int8")
net = jn.Sequential([jn.Conv3D(24, 3), jn.Conv3D(40, 3, padding=1), "flatten", jn.Dense(2)], (9, 10, 10, 16))
jn.Trainer(net).step(np.ones((6, *net.input_shape), np.float32), np.zeros(6, int))
main(["train", "--epochs", "1"], standalone_mode=False)
print(sorted(set(native._addresses) - warm))
"""
    assert run_python(code, cwd=tmp_path).splitlines()[-1] == "[]"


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


def test_a_table_beside_boosted_trees(tmp_path):
    for rival in ("lightgbm", "catboost"):
        pytest.importorskip(rival)
    path, results_file = write(tmp_path / "sales.csv", [NAMES, *sales(100)]), tmp_path / "results.json"
    table = jitnet("bench", "trees", path, "--target", "price", "--splits", 1, "--json", results_file).stdout
    engines = json.loads(results_file.read_text())["tables"][str(path)]["engines"]
    assert list(engines) == ["jitnet", "LightGBM", "CatBoost"]
    assert all(0 < each["error"] < 700 for each in engines.values())  # the prices' deviation is 850
    assert "of CatBoost's" in table


def test_forecasts_beside_each_installed_rival(tmp_path):
    rows = [(name, step, size * (9 + step % 4) + step) for name, size in (("a", 1), ("b", 50)) for step in range(30)]
    given = [write(tmp_path / "series.csv", [["id", "t", "y"], *rows]), "--target", "y", "--group", "id"]
    table = jitnet("bench", "forecasts", *given, "--forecast", 4, "--each", "--json", tmp_path / "out.json").stdout
    engines = json.loads((tmp_path / "out.json").read_text())["engines"]
    assert engines["jitnet"]["mase"] < engines["last season"]["mase"] == pytest.approx(1)
    assert "4 step(s) of 2 series, with a season of 4" in table


def test_every_layer_that_computes_is_timed():
    built_in = {name for name in LAYERS.names() if LAYERS[name].__module__.startswith("jitnet.layers")}
    assert built_in - {spec["type"] for piece in PIECES.values() for spec in piece.layers} == {
        "flatten",
        "identity",
        "parameter",
        "reshape",
    }


def test_wrong_results_are_not_timed():
    with pytest.raises(jn.StateError, match="Nothing was timed"):
        training.check_losses("A rival", [2.3, 2.2], [2.3, 2.21])
    with pytest.raises(jn.StateError, match="Nothing was timed"):
        pieces.check_agreement("A rival", [np.array([1, 2.0])], [np.array([2, 1.0])], is_random=False)


def test_an_unknown_name_lists_the_near_matches():
    assert "Did you mean 'lenet'" in CliRunner().invoke(main, ["bench", "train", "--only", "lennet"]).stderr
