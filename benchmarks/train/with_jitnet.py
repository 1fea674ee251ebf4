"""jitnet's side of `jitnet bench train`: the public `fit`, with its input checks and its running accuracy."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from jitnet.benchmarks.harness import machine
from jitnet.benchmarks.harness.workloads import Workload
from jitnet.benchmarks.train import peak, profile

import jitnet as jn
from jitnet.core import native
from jitnet.core.threads import get_threads, using_threads
from jitnet.engine.mirrors import on_host

_DENORMAL = 1e-40


class Engine:
    device = "cpu"
    describe_machine = staticmethod(machine.describe_machine)

    def load(
        self, workload: Workload, weights: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray, also: Sequence[str] = ()
    ) -> list[str]:
        """Returns the ways in which this engine can run the workload."""
        self.workload, self.weights, self.x, self.y, self.has_compiled = workload, weights, x, y, False
        self.first_weights: dict[str, dict[str, np.ndarray]] = {}
        self.trainers = {variant: self._trainer(variant) for variant in ("fit", *also) if variant != "graphs"}
        return list(self.trainers)

    def _trainer(self, variant: str) -> jn.Trainer:
        if variant == "from-torch":
            net = self._converted().to(self.device)
        else:
            net = self.workload.network(device=self.device)
            net.load_state_dict(self.weights)
        self.first_weights[variant] = net.state_dict()
        return self.workload.trainer(net, precision="bf16" if variant == "bf16" else "full")

    def _converted(self) -> jn.Network:
        from jitnet.benchmarks.harness.torch_models import load_weights
        from jitnet.benchmarks.train.with_torch import build

        module = build(self.workload)
        load_weights(module, self.weights)
        return jn.from_torch(module, self.workload.input_shape)

    def first_losses(self, variant: str, steps: int) -> list[float]:
        """Of the first batches in their order, from the given weights and a fresh optimizer."""
        self._begin(variant)
        self.trainers[variant].optimizer.reset()
        batches = [slice(step * self.workload.batch, (step + 1) * self.workload.batch) for step in range(steps)]
        with native.on_compile(lambda: setattr(self, "has_compiled", True)):
            return [self._fit(variant, rows, 1)["loss"][0] for rows in batches]

    def compiled(self) -> bool:
        return self.has_compiled

    def time_epochs(self, variant: str, epochs: int) -> float:
        self._begin(variant)
        began = time.perf_counter()
        self._fit(variant, slice(None), epochs)
        return time.perf_counter() - began

    def train_on(self, variant: str) -> None:
        """For one more epoch."""
        self._fit(variant, slice(None), 1)

    def accuracy(self, variant: str, x: np.ndarray, y: np.ndarray) -> float:
        return self.trainers[variant].evaluate(x, y)["accuracy"]

    def peak_gflops(self) -> float:
        return peak.peak_gflops(get_threads())

    def profile(self) -> list[dict[str, Any]]:
        self.trainers["profiled"] = self._trainer("profiled")
        run = functools.partial(self.time_epochs, "profiled", 2)
        return profile.profile(run, 2 * self.workload.batches, self.workload.batch)

    def _begin(self, variant: str) -> None:
        trainer, weights = self.trainers[variant], dict(self.first_weights[variant])
        if variant == "denormals":
            # Like the end of a long run: the one class is so certain that the others' probabilities are about e⁻⁹⁵.
            last_bias = next(reversed(weights))
            weights[last_bias] = 95 * np.eye(len(weights[last_bias]))[0]
            for moments in trainer.optimizer._state.per_weight.values():
                on_host(moments).fill(_DENORMAL)
        trainer.net.load_state_dict(weights)

    def _fit(self, variant: str, rows: slice, epochs: int) -> dict[str, list[float]]:
        x, y = self.x[rows], self.y[rows] * (variant != "denormals")
        with using_threads(1 if variant == "one-thread" else None):
            return self.trainers[variant].fit(x, y, epochs=epochs, batch_size=self.workload.batch, progress=False)
