"""jitnet's side of `jitnet bench online`: the public `step`, with its checks."""

import itertools
import time
from typing import Any

import numpy as np
from jitnet.benchmarks.harness.machine import resident_bytes

import jitnet as jn

INPUTS, UNITS, LEARNING_RATE = 8, 32, 1e-3


def network(cell: str) -> jn.Network:
    return jn.Sequential([{"type": cell, "units": UNITS}, jn.Dense(1)], (None, INPUTS), seed=0)


class Engine:
    def make_learner(self, cell: str, weights: dict[str, np.ndarray]) -> Any:
        net = network(cell)
        net.load_state_dict(weights)
        return jn.OnlineLearner(net, "mse", jn.Adam(LEARNING_RATE))

    def start(
        self, cell: str, weights: dict[str, np.ndarray], xs: np.ndarray, ys: np.ndarray, steps: int
    ) -> list[np.ndarray]:
        """Returns the first predictions."""
        self.learner, self.stream = self.make_learner(cell, weights), list(zip(xs, ys, strict=True))
        return [self.learner.step(x, y) for x, y in self.stream[:steps]]

    def time(self) -> float:
        began = time.perf_counter()
        for x, y in self.stream:
            self.learner.step(x, y)
        return 1e6 * (time.perf_counter() - began) / len(self.stream)

    def watch_memory(self, steps: int) -> list[int | None]:
        """Before the steps and after each tenth of them."""
        sizes, stream = [resident_bytes()], itertools.cycle(self.stream)
        for _ in range(10):
            for x, y in itertools.islice(stream, -(-steps // 10)):
                self.learner.step(x, y)
            sizes.append(resident_bytes())
        return sizes
