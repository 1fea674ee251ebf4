"""`jitnet bench predict`: the public `predict`, beside onnxruntime on the exported model."""

import contextlib
import functools
import operator
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine, is_installed
from jitnet.benchmarks.harness.processes import Process
from jitnet.benchmarks.harness.workloads import WORKLOADS
from jitnet.benchmarks.layers.run import check_agreement

import jitnet as jn

MODELS = {name: workload.network for name, workload in WORKLOADS.items()} | {
    "resnet18": functools.partial(jn.resnet18, seed=0)
}
BATCHES = (1, 256)
_TURN_SECONDS = 0.2


class Engine:
    def load(self, path: Path, threads: int, precision: str) -> None:
        if path.suffix == ".onnx":
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            self._predict = lambda x: session.run(None, {"input": x})[0]
        else:
            self._predict = functools.partial(jn.load(path).predict, precision=precision)

    def answer(self, x: np.ndarray) -> np.ndarray:
        self._x = x
        return self._predict(x)

    def time(self) -> float:
        return turns.microseconds(functools.partial(self._predict, self._x), _TURN_SECONDS)


def run(
    only: Sequence[str], threads: int, rounds: int, say: Callable[[str], None], precision: str = "full"
) -> dict[str, Any]:
    results = {}
    for name in turns.select(MODELS, only, operator.eq):
        say(f"Timing {name}")
        net = MODELS[name]()
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            files = {"jitnet": folder / "model.safetensors"}
            net.save(files["jitnet"])
            if is_installed("onnx", "onnxruntime"):
                files["onnxruntime"] = folder / "model.onnx"
                jn.export_onnx(net, files["onnxruntime"])
                if precision == "int8":
                    _quantize(files["onnxruntime"], net.input_shape)
            processes = {engine: stack.enter_context(Process("prediction", threads)) for engine in files}
            for engine, process in processes.items():
                process.call("load", files[engine], threads, precision)
            for batch in BATCHES:
                x = np.random.default_rng(0).standard_normal((batch, *net.input_shape), np.float32)
                results[f"{name}, batch {batch}"] = _compare(processes, x, rounds, precision)
    return {
        "machine": describe_machine(threads),
        "models": results,
        "geometric_mean": turns.geometric_mean(result["speedup"] for result in results.values()),
    }


def _quantize(path: Path, shape: tuple[int, ...]) -> None:
    """onnxruntime's fastest int8, whose activations have fixed scales and stay in 8 bits between layers."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"input": np.random.default_rng(1).standard_normal((8, *shape), np.float32)}])

        def get_next(self) -> Any:
            return next(self.batches, None)

    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Samples(), per_channel=True, activation_type=quantization.QuantType.QUInt8)


def _compare(processes: dict[str, Process], x: np.ndarray, rounds: int, precision: str) -> dict[str, Any]:
    ours, *theirs = (process.call("answer", x) for process in processes.values())
    for answer in theirs if precision == "full" else ():  # in int8, each rounds in its own way
        check_agreement("onnxruntime", [answer], [ours], is_random=False)
    timings = turns.take_turns({name: functools.partial(each.call, "time") for name, each in processes.items()}, rounds)
    summaries = {engine: turns.summarize(times) for engine, times in timings.items()}
    speedup = summaries["onnxruntime"]["median"] / summaries["jitnet"]["median"] if theirs else None
    return {"call_us": summaries, "speedup": speedup}
