"""`jitnet bench sklearn`: the estimators' `fit` beside scikit-learn's MLP, at the same size, batch and epochs."""

import functools
import operator
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import turns
from jitnet.benchmarks.harness.machine import describe_machine
from jitnet.benchmarks.harness.processes import Process

import jitnet as jn
from jitnet.core.errors import StateError
from jitnet.core.extras import require

# The samples and features, the hidden layers, the batch and the epochs
TASKS: dict[str, tuple[tuple[int, int], tuple[int, ...], int, int]] = {
    "digits": ((1797, 64), (100,), 200, 100),
    "classify": ((10_000, 32), (64, 64), 32, 5),
    "regress": ((10_000, 20), (128, 64), 200, 10),
}
_SCORE_TOLERANCE = 0.05


class Engine:
    def load(self, task: str, is_ours: bool, dtype: str) -> None:
        from sklearn import neural_network

        from jitnet import sklearn

        shape, hidden, batch, epochs = TASKS[task]
        rng = np.random.default_rng(0)
        regresses = task == "regress"
        if task == "digits":
            images, y = jn.load_digits()
            x = images.reshape(shape) / 16
        else:
            x = rng.standard_normal(shape)
            signals = np.tanh(x @ rng.standard_normal((shape[1], 4)) / 4)
            y = signals.sum(1).astype(dtype) if regresses else signals.argmax(1)
        kinds = (
            (sklearn.JitnetClassifier, sklearn.JitnetRegressor)
            if is_ours
            else (neural_network.MLPClassifier, neural_network.MLPRegressor)
        )
        self.estimator = kinds[regresses](
            hidden_layer_sizes=hidden, batch_size=batch, max_iter=epochs, n_iter_no_change=epochs, random_state=0
        )
        self.data = x.astype(dtype), y

    def time(self) -> float:
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            began = time.perf_counter()
            self.estimator.fit(*self.data)
        return 1e3 * (time.perf_counter() - began)

    def score(self) -> float:
        self.time()
        return self.estimator.score(*self.data)


def run(only: Sequence[str], threads: int, rounds: int, say: Callable[[str], None]) -> dict[str, Any]:
    require("sklearn", "sklearn", "This benchmark")
    results = {}
    with Process("estimators", threads) as ours, Process("estimators", threads) as theirs:
        engines = {"jitnet": ours, "scikit-learn": theirs}
        for task, dtype in (
            (task, dtype) for task in turns.select(TASKS, only, operator.eq) for dtype in ("float64", "float32")
        ):
            say(f"Timing {task} on {dtype}")
            for process in engines.values():
                process.call("load", task, process is ours, dtype)
            scores = [process.call("score") for process in engines.values()]
            if scores[0] < scores[1] - _SCORE_TOLERANCE:
                raise StateError(
                    f"On {task}, jitnet scored {scores[0]:.3f} and scikit-learn {scores[1]:.3f}. Nothing was timed."
                )
            timings = turns.take_turns(
                {name: functools.partial(each.call, "time") for name, each in engines.items()}, rounds
            )
            times = {name: turns.summarize(each) for name, each in timings.items()}
            results[f"{task}, {dtype}"] = {
                "fit_ms": times,
                "scores": scores,
                "speedup": times["scikit-learn"]["median"] / times["jitnet"]["median"],
            }
    mean = turns.geometric_mean(each["speedup"] for each in results.values())
    return {"machine": describe_machine(threads), "tasks": results, "geometric_mean": mean}
