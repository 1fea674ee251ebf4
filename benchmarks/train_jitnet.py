"""jitnet's side of `jitnet bench train`: the public `fit`, with its input checks and its running accuracy."""

import time

import numpy as np
from jitnet.benchmarks.workloads import LEARNING_RATE, Workload

import jitnet as jn
from jitnet.core import native


class Engine:
    device = "cpu"

    def load(self, workload: Workload, weights: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray) -> list[str]:
        """Returns the ways in which this engine can run the workload."""
        self.net = jn.Sequential(workload.layers, workload.input_shape, seed=0, device=self.device)
        self.trainer = jn.Trainer(self.net, "cross_entropy", jn.Adam(LEARNING_RATE))
        self.batch, self.weights, self.x, self.y, self.has_compiled = workload.batch, weights, x, y, False
        return ["fit"]

    def first_losses(self, variant: str, steps: int) -> list[float]:
        """Of the first batches in their order, from the given weights and a fresh optimizer."""
        self._begin(variant)
        self.trainer.optimizer.reset()
        batches = [slice(step * self.batch, (step + 1) * self.batch) for step in range(steps)]
        with native.on_compile(lambda: setattr(self, "has_compiled", True)):
            return [self._fit(self.x[rows], self.y[rows], 1)["loss"][0] for rows in batches]

    def compiled(self) -> bool:
        return self.has_compiled

    def time_epochs(self, variant: str, epochs: int) -> float:
        self._begin(variant)
        began = time.perf_counter()
        self._fit(self.x, self.y, epochs)
        return time.perf_counter() - began

    def _begin(self, variant: str) -> None:
        self.net.load_state_dict(self.weights)
        self.net.store.device.uses_graphs = variant == "graphs"

    def _fit(self, x: np.ndarray, y: np.ndarray, epochs: int) -> dict[str, list[float]]:
        return self.trainer.fit(x, y, epochs=epochs, batch_size=self.batch, progress=False)
