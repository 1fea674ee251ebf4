"""The usual call of a server: one array that is one batch. The general way would take longer than a small network."""

from typing import Any

import numpy as np

from jitnet.core.errors import DataError
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels import strided
from jitnet.networks.inputs import check_values
from jitnet.networks.passes import Prediction


class Serving(Prediction):
    """For a network with one input and one output. It checks the values itself: indices below `limit`, or finite."""

    def __init__(self, store: ParameterStore, *given: Any, limit: int | None, **options: Any) -> None:
        self._limit, self._dtype = limit, store.dtype
        # Each thread checks the samples that it is about to read. NumPy would draw them all to the caller's core.
        self._plan_checks = limit is None and store.device.can_run(strided.check_finite)
        super().__init__(store, *given, **options)
        self._output = self.outputs[0].array

    def _before_layers(self, plan: Plan, inputs: list[Tensor]) -> None:
        if self._plan_checks:
            plan.each(strided.check_finite, inputs[0], len(plan.faults), plan.counters)
            plan.faults.append(lambda: DataError("x must hold finite numbers."))

    def answer(self, x: np.ndarray) -> np.ndarray:
        if not (self._plan_checks and x.dtype == self._dtype):
            check_values("x", x, self._limit, self._dtype)
        try:
            self.run_on(x)
        except Exception as error:
            fault = error
        else:
            return self._output[: len(x)].copy()
        check_values("x", x, self._limit, self._dtype)  # which says where, also if a layer met the value first
        raise fault
