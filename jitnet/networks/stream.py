"""Prediction one input at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data import arrays
from jitnet.data.single import as_one, is_surely_small
from jitnet.networks.inputs import check_values
from jitnet.networks.internals import HasInternals
from jitnet.ops.nodes import TimeUse


class Stream:
    """One sequence on its way through a network. `net.stream()` makes one.

    It holds only the recurrent layers' state, so it is cheap, and it always uses the network's present weights.
    Each thread may step streams of its own.
    """

    def __init__(self, net: HasInternals) -> None:
        timeline = net._internals.timeline
        if timeline.has_sequences:
            timeline.require(TimeUse.PAST, "A stream", "Give predict the latest steps as a whole.")
        self._net, self._steps = net, 1 if timeline.has_sequences else None
        self._input_shapes, self._output_shapes = (
            [timeline.step_shape(node) if self._steps else node.shape for node in nodes]
            for nodes in (timeline.inputs, timeline.outputs)
        )
        self._only_shape = self._input_shapes[0] if net._internals.index_limits == [None] else None
        self._state = np.zeros(timeline.state_size, net.dtype)

    def step(self, x: Any) -> Any:
        """The output for one more step, which has no batch axis. A bad input raises and changes nothing."""
        outputs, self._state = self._look_ahead(self._check(x))
        return outputs[0] if len(outputs) == 1 else outputs

    def reset(self) -> None:
        """Begin a new sequence."""
        self._state = np.zeros_like(self._state)

    def copy(self) -> "Stream":
        """A stream that goes on from here by itself, on the same weights."""
        twin = Stream(self._net)
        twin._state = self._state.copy()
        return twin

    def _check(self, x: Any) -> list[np.ndarray]:
        if self._only_shape is not None:
            return [as_one("x", x, self._only_shape, self._net.dtype)]
        checked = []
        members = arrays.one_for_each("x", x, len(self._input_shapes), "inputs")
        for (name, member), shape, limit in zip(
            members, self._input_shapes, self._net._internals.index_limits, strict=True
        ):
            checked.append(as_one(name, member, shape, self._net.dtype))
            if limit is not None:
                check_values(name, np.atleast_1d(checked[-1]), limit, None)
        return checked

    def _look_ahead(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        """The outputs and the next state for checked inputs."""
        with self._net._internals.plans.prediction(1, self._steps, carries=True) as plan:
            assert plan.carry
            for port, array in zip(plan.inputs, inputs, strict=True):
                port.array[0] = array
                if port.lengths is not None:
                    port.lengths[0] = 1
            plan.carry.before[:] = self._state
            plan.run(1)
            outputs = [
                port.array.reshape(shape).copy() for port, shape in zip(plan.outputs, self._output_shapes, strict=True)
            ]
            return outputs, _require_finite_state(plan.carry.after.copy())


def _require_finite_state(state: np.ndarray) -> np.ndarray:
    if not is_surely_small(state) and not np.isfinite(state).all():
        raise DataError("This input would make the recurrent state overflow, so it was not taken. Scale the inputs.")
    return state
