"""Tests that need NUMBA_ENABLE_CUDASIM=1 before Numba is imported. test_cuda.py runs them in processes of their own."""

import inspect
import pickle
import sys
from threading import Thread

import numpy as np
import pytest
from jitnet.benchmarks import gpu
from jitnet.benchmarks.cases import cases
from jitnet.benchmarks.harness import tables
from jitnet.benchmarks.harness.workloads import Workload
from jitnet.benchmarks.layers import run as pieces
from jitnet.benchmarks.layers.catalogue import Piece
from jitnet.benchmarks.train import run as training
from numba.cuda.simulator.kernel import BlockThread
from numba.cuda.simulator.kernelapi import FakeCUDAShared

import jitnet as jn
from jitnet.compiler import simplify
from jitnet.core.compile import Kernel as CpuKernel
from jitnet.cuda import card, launches
from jitnet.cuda.catalogue import counterpart
from jitnet.cuda.runtime import TWINS
from jitnet.kernels import recurrent
from tests.cli.support import jitnet, metrics
from tests.networks.test_own_formulas import SquaredGain
from tests.ops.cases import CASES as OPERATIONS
from tests.ops.comparing import Comparison
from tests.support import assert_close, assert_same_state, blobs, small_classifier
from tests.training.test_divergence import lookup, root_of_error

CASES = cases(small=True)


@pytest.fixture(autouse=True)
def _mend_the_simulator(monkeypatch):
    """Its threads race to make a block's shared array, and may each keep one. It also polls them, holding the GIL."""
    plain = FakeCUDAShared.array

    def array(self, shape, dtype, alignment=None):
        if shape == 0:
            return plain(self, shape, dtype)
        return self._allocations.setdefault(sys._getframe(1).f_lineno, np.full(shape, np.nan, str(dtype)))

    def is_alive(self):  # sleeps until the thread ends or comes to a barrier, which leaves the GIL to those that work
        while not self.syncthreads_blocked and Thread.is_alive(self):
            self.join(1e-4)
        return Thread.is_alive(self)

    monkeypatch.setattr(FakeCUDAShared, "array", array)
    monkeypatch.setattr(BlockThread, "is_alive", is_alive)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_cpu(name, monkeypatch):
    launched, launch = [], launches._simulate
    monkeypatch.setattr(launches, "_simulate", lambda *arguments: launched.append(launch(*arguments)))
    for actual, expected in zip(CASES[name]("cuda"), CASES[name]("cpu"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert launched


def test_a_difference_is_noticed():
    assert gpu.worst_error([np.array([1.001, 0])], [np.array([1.0, 0])], small=True) > 1
    assert gpu.worst_error([np.array([np.nan])], [np.array([1.0])], small=False) > 1


@pytest.mark.parametrize("name", ["matmul from the left", "einsum bhij,hjk,k->bki", "take", "mean over (0, -2)"])
def test_operations(name):
    Comparison(*OPERATIONS[name], batch=2).check_value(device="cuda")


@pytest.mark.parametrize(("dtype", "causal", "queries", "keys"), [("float32", True, 17, 17), ("float64", False, 9, 5)])
def test_attention_over_several_tiles(dtype, causal, queries, keys):
    rng, results = np.random.default_rng(0), []
    arrays = [rng.normal(size=(1, *shape)) for shape in ((queries, 3), (keys, 3), (keys, 9))]
    inputs, dy = [jn.Input(each.shape[1:]) for each in arrays], rng.normal(size=(1, queries, 9))
    for device in ("cuda", "cpu"):
        y = jn.ops.attention(*inputs, causal=causal, dropout=0.2)
        net = jn.Graph(inputs, y, seed=0, dtype=dtype, device=device)
        results.append([net.forward(arrays, training=True), *net.backward(dy)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_attention_reads_its_heads_in_place():
    x, results = np.random.default_rng(0).normal(size=(2, 3, 4)), []
    for device in ("cuda", "cpu"):
        net = jn.Sequential([jn.MultiHeadAttention(2, causal=True)], (3, 4), seed=0, device=device)
        results.append([y := net.forward(x), net.backward(y)])
    assert_close(*results, 1e-4)


@pytest.mark.parametrize(("cell", "lengths"), [(jn.LSTM, None), (jn.GRU, [3, 1])])
def test_a_wide_cell_has_a_tiled_product_at_each_step(cell, lengths, monkeypatch):
    monkeypatch.setattr(simplify, "_MOST_WEIGHTS_FOR_A_BLOCK", 0)
    monkeypatch.delitem(TWINS, recurrent.recur)  # so that the cell's own kernel cannot run
    x, results = np.random.default_rng(0).normal(size=(2, 3, 2)), []
    for device in ("cuda", "cpu"):
        net = jn.Sequential([cell(2)], (None if lengths else 3, 2), seed=0, device=device)
        y = net.forward(x, lengths=lengths)
        results.append([y, net.backward(y), *net.gradients().values()])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_a_product_over_several_tiles():
    rng, inputs = np.random.default_rng(0), [jn.Input((9, 5)), jn.Input((10, 5))]
    a, b = (rng.normal(size=(2, *each.shape)) for each in inputs)
    net = jn.Graph(inputs, inputs[0] @ jn.ops.swapaxes(inputs[1], 1, 2), device="cuda")
    assert_close(y := net.forward([a, b]), a @ b.swapaxes(1, 2), 1e-5)
    for actual, expected in zip(net.backward(y), (y @ b, y.swapaxes(1, 2) @ a), strict=True):
        assert_close(actual, expected, 1e-5)


def test_twins_take_the_same_arguments():
    found = [each for each in TWINS if isinstance(each, CpuKernel)]
    assert len(found) > 40
    for kernel in found:
        own = inspect.signature(counterpart(kernel, np.dtype("float32")).body).parameters
        wanted = inspect.signature(kernel.body).parameters
        assert [name for name in own if name not in ("shared", "with_scores")] == list(wanted)


def test_models_checkpoints_and_optimizers_move_between_devices(tmp_path):
    (x, y), options = blobs(6), {"batch_size": 3, "progress": False}
    expected = small_classifier(dtype="float64")
    jn.Trainer(expected).fit(x, y, epochs=4, **options)
    for epochs, device in enumerate(("cuda", "cpu", "cuda"), 1):
        trainer = jn.Trainer(small_classifier(dtype="float64", device=device))
        trainer.fit(x, y, epochs=epochs, checkpoint=tmp_path / "checkpoint", resume=True, **options)
    assert pickle.loads(pickle.dumps(trainer.net)).device == "cuda"
    trainer.net.to("cpu")
    trainer.fit(x, y, **options)
    assert_same_state(trainer.net.state_dict(), expected.state_dict(), 1e-10)
    trainer.net.to("cuda").save(tmp_path / "model")
    assert jn.load(tmp_path / "model").device == "cpu"
    assert_close(jn.load(tmp_path / "model", device="cuda").predict(x), expected.predict(x), 1e-10)


def test_a_custom_layer_runs_on_the_host_between_launches():
    x, y = blobs(6)
    nets = [
        jn.Sequential([jn.Dense(3), SquaredGain(), jn.Dense(3)], 5, seed=0, device=each) for each in ("cuda", "cpu")
    ]
    for net in nets:
        jn.Trainer(net).fit(x, y, batch_size=2, epochs=2, progress=False)
    assert_same_state(nets[0].state_dict(), nets[1].state_dict(), 1e-5)


def test_a_burst_of_steps_is_one_replay_and_halts_before_a_bad_update(monkeypatch):
    monkeypatch.setattr("jitnet.training.steps.plan._BURST_SECONDS", 1e9)
    net, x = jn.Sequential([jn.Dense(1)], 1, seed=0, device="cuda"), np.ones((6, 1))
    trainer, replays = jn.Trainer(net, "mse", jn.SGD(0.1)), []
    trainer.fit(x, x, batch_size=1, progress=False)
    monkeypatch.setattr(card, "enter", lambda: replays.append(1))
    expected = jn.Trainer(net.copy().to("cpu"), "mse", jn.SGD(0.1))
    expected.fit(x[:3], x[:3], batch_size=1, progress=False)
    with pytest.raises(jn.DivergenceError, match="step 4"):
        trainer.fit(x, [1, 1, 1, 1e30, 1, 1], batch_size=1, shuffle=False, progress=False)
    assert len(replays) == 2  # the second looks for the cause
    assert_same_state(net.state_dict(), expected.net.state_dict(), 1e-6)


def test_a_gradient_that_is_not_finite_halts_the_update():
    x, y, states = np.arange(8).reshape(4, 2), np.array([1, 1, 0, 1]), []
    for device in ("cuda", "cpu"):
        net = lookup(sparse=True).to(device)
        with pytest.raises(jn.DivergenceError, match="step 3"):
            jn.Trainer(net, root_of_error, jn.SGD(0.1)).fit(x, y, batch_size=1, shuffle=False, progress=False)
        states.append(net.state_dict())
    assert_same_state(*states, 1e-5)


def test_an_array_that_python_holds_follows_training_and_can_be_written_to():
    class Scale(jn.Module):
        def __init__(self):
            self.factor = jn.Parameter(1, 1.0)

        def forward(self, x):
            return x * self.factor

    net = jn.Sequential([module := Scale()], 1, device="cuda")
    held = module.factor.value
    jn.Trainer(net, "mse", jn.SGD(0.25)).step([[1]], [[0]])
    assert held == 0.5
    held[...] = 3
    assert net.predict([[1]]) == 3


def test_data_is_uploaded_once_a_fit_and_anew_after_it_changes(monkeypatch):
    uploads, allocate = [], card.Memory
    monkeypatch.setattr(card, "Memory", lambda size: uploads.append(size) or allocate(size))
    x, y = np.random.default_rng(0).normal(size=(7, 11)).astype("float32"), np.ones((7, 1), "float32")
    trainers = [jn.Trainer(jn.Sequential([jn.Dense(1)], 11, seed=0, device=each), "mse") for each in ("cuda", "cpu")]
    for fits in (1, 2):
        for trainer in trainers:
            trainer.fit(x, y, batch_size=4, epochs=2, progress=False)
        assert uploads.count(x.nbytes) == fits
        x += 1
        y -= 3
    assert_same_state(trainers[0].net.state_dict(), trainers[1].net.state_dict(), 1e-5)
    for _ in range(2):
        assert_close(trainers[0].net.predict(x), trainers[1].net.predict(x), 1e-5)
        x *= 2


def test_streams_and_their_copies():
    net, xs = jn.Sequential([jn.LSTM(2), jn.Dense(1)], (None, 2), seed=0), np.random.default_rng(0).normal(size=(3, 2))
    expected, stream = net.predict(xs[None])[0], net.to("cuda").stream()
    stream.step(xs[0])
    for each in (stream.copy(), stream):
        each.step(xs[1])
        assert_close(each.step(xs[2]), expected, 1e-5)


@pytest.mark.parametrize("name", ["fit convolutional", "fit recurrent", "fit truncated"])
def test_data_that_does_not_fit_goes_over_in_batches(name, monkeypatch):
    monkeypatch.setattr(card, "free_bytes", lambda: 0)
    assert gpu.worst_error(CASES[name]("cuda"), CASES[name]("cpu"), small=True) <= 1


class Centered(jn.CustomLayer):
    def make_parameters(self, shape):
        return {"mean": jn.Parameter(shape, lambda rng, shape: 0, learned=False)}

    def forward(self, x, training):
        self.parameters["mean"].value[...] += x.mean(0) / 8
        return x - self.parameters["mean"].value, None

    def backward(self, saved, dy):
        return dy, {}


def test_python_sees_what_stays_on_the_gpu_and_the_gpu_sees_what_python_writes():
    x, y = blobs(4)
    states = []
    for device in ("cuda", "cpu"):
        net = jn.Sequential([jn.Dense(2), Centered(), jn.BatchNorm(), jn.Dense(3)], 5, seed=0, device=device)
        trainer = jn.Trainer(net, optimizer=jn.SGD(0.1, 0.9, accumulate=2))
        for _ in range(3):
            trainer.step(x, y)
        trainer, head = pickle.loads(pickle.dumps(trainer)), net[3].copy()
        trainer.step(x, y)
        trainer.net.load_state_dict({"0.bias": [1, 2]}, strict=False)
        trainer.net.backward(trainer.net.forward(x))
        trainer.net.freeze(2).backward(trainer.net.forward(x), accumulate=True)
        gradients = {f"d {key}": value for key, value in trainer.net.gradients().items()}
        states.append(trainer.net.state_dict() | gradients | {"head": jn.Sequential([head], 2).predict(x[:, :2])})
    assert_same_state(*states, 1e-4)
    assert jn.check_gradients(jn.Sequential([jn.Dense(1)], 1, device="cuda"), probes=1)


def test_the_benchmarks_time_the_device(monkeypatch):
    tiny = {"tiny": Workload([{"type": "dense", "units": 10}], (2,), 2, 3)}
    monkeypatch.setitem(pieces.PIECES, "tiny", Piece([{"type": "relu"}], (2, 3)))
    trained, passed = training.run(tiny, training.Setup(1, 1, "cuda"), print), pieces.run(["tiny"], 1, 1, print, "cuda")
    for table in (tables.training_table(trained), tables.pieces_table(passed)):
        assert all(text in table for text in ("CUDA simulator", "TF32", "tiny"))


def test_full_memory_gets_a_clear_error():
    with pytest.raises(jn.DeviceMemoryError, match="smaller batch"):
        card.Memory(1 << 60)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=blobs(12)[0], y=blobs(12)[1])
    for device in ("cuda", "cpu"):
        jitnet(
            "train",
            "--data",
            "data.npz",
            "--device",
            device,
            "--epochs",
            2,
            "--out",
            device,
            "--set",
            "model=[{type: dense, units: 3}]",
        )
    assert metrics("cuda")["validation"] == pytest.approx(metrics("cpu")["validation"], rel=1e-4)
    assert "1 of 1" in jitnet("bench", "gpu", "--small", "--only", "loss mse", "--json", "results.json").stdout
