"""Prediction one input at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.compiler.kv_cache import counts_steps, with_kv_cache
from jitnet.compiler.lowering import storage_of
from jitnet.core.errors import DataError
from jitnet.data import arrays
from jitnet.data.single import as_one, is_surely_small
from jitnet.ir.nodes import DType
from jitnet.ir.primitive import TimeUse
from jitnet.networks.inputs import check_type, check_values
from jitnet.networks.internals import HasInternals
from jitnet.networks.kv_cache import Past


class Stream:
    """One sequence on its way through a network. `net.stream()` makes one.

    It holds only the recurrent layers' state and attention's keys and values, and always uses the network's present
    weights. Each thread may step streams of its own.
    """

    def __init__(self, net: HasInternals) -> None:
        timeline = net._internals.timeline
        self._past = Past() if timeline.has_sequences and counts_steps(timeline) else None
        if timeline.has_sequences:
            (with_kv_cache(timeline, 2) if self._past else timeline).require(
                TimeUse.PAST, "A stream", "Give predict the latest steps as a whole."
            )
            timeline.require_noise_for_each_step("A stream", training=False)
        self._net, self._steps = net, 1 if timeline.has_sequences else None
        self._input_shapes, self._output_shapes = (
            [timeline.step_shape(node) if self._steps else node.shape for node in nodes]
            for nodes in (timeline.inputs, timeline.outputs)
        )
        self._input_dtypes = [x.dtype for x in timeline.inputs]
        is_plain = net._internals.index_limits == [None] and self._input_dtypes == [DType.FLOAT]
        self._only_shape = self._input_shapes[0] if is_plain else None
        self._state = np.zeros(timeline.state_size, net.dtype)

    def step(self, x: Any) -> Any:
        """The output for one more step, which has no batch axis. A bad input raises and changes nothing."""
        outputs, self._state = self._look_ahead(self._check(x))
        return outputs[0] if len(outputs) == 1 else outputs

    def reset(self) -> None:
        """Begin a new sequence."""
        self._state, self._past = np.zeros_like(self._state), self._past and Past()

    def copy(self) -> "Stream":
        """A stream that goes on from here by itself, on the same weights."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _state=self._state.copy(), _past=copy.deepcopy(self._past))
        return twin

    __copy__ = copy

    def _check(self, x: Any) -> list[np.ndarray]:
        if self._only_shape is not None:
            return [as_one("x", x, self._only_shape, self._net.dtype)]
        checked = []
        members = arrays.one_for_each("x", x, len(self._input_shapes), "inputs")
        kinds = zip(self._input_shapes, self._input_dtypes, self._net._internals.index_limits, strict=True)
        for (name, member), (shape, dtype, limit) in zip(members, kinds, strict=True):
            if dtype is not DType.FLOAT:
                check_type(name, np.atleast_1d(arrays.as_numbers(name, member)), dtype)
            checked.append(as_one(name, member, shape, storage_of(dtype, self._net.dtype)))
            if limit is not None:
                check_values(name, np.atleast_1d(checked[-1]), limit, None)
        return checked

    def _look_ahead(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        """The outputs and the next state for checked inputs. Attention's past moves on at once."""
        past = self._past
        with self._net._internals.plans.prediction(1, self._steps, carries=True, room=past.room if past else 0) as plan:
            assert plan.carry
            if past:
                past.lend(plan, len(inputs))
            for port, array in zip(plan.inputs, inputs, strict=False):
                port.array[0] = array
                if port.lengths is not None:
                    port.lengths[0] = 1
            plan.carry.before[:] = self._state
            plan.run(1)
            outputs = [
                port.array.reshape(shape).copy() for port, shape in zip(plan.outputs, self._output_shapes, strict=True)
            ]
            state = _require_finite_state(plan.carry.after.copy())
            if past:
                for output in outputs:
                    _require_finite_state(output)
                past.take_step(plan, len(inputs))
            return outputs, state


def _require_finite_state(state: np.ndarray) -> np.ndarray:
    if not is_surely_small(state) and not np.isfinite(state).all():
        raise DataError("This input would make the recurrent state overflow, so it was not taken. Scale the inputs.")
    return state
