"""A network's inputs, checked."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.compiler.timeline import Timeline
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, ShapeError
from jitnet.data import arrays, sequences
from jitnet.data.sequences import Spans
from jitnet.engine.plan_cache import capacity_for, steps_for
from jitnet.ir.nodes import DType
from jitnet.ir.primitive import TimeUse


@dataclass(frozen=True)
class Inputs:
    """An array for each input, with a row for each sample; or, where it has spans, for each step."""

    arrays: list[np.ndarray]
    spans: list[Spans | None]
    output_spans: list[Spans | None]
    count: int

    @property
    def lengths(self) -> np.ndarray | None:
        """Of each sample's longest input."""
        return np.max([each.lengths for each in self.spans if each], 0) if any(self.spans) else None

    def steps(self, timeline: Timeline, rows: Any = slice(None)) -> tuple[int, ...] | None:
        """What each input is padded to, in a batch of these rows."""
        longest = [each.lengths[rows].max() if each else 0 for each in self.spans]
        return tuple(map(int, timeline.padded_lengths(longest))) if any(self.spans) else None

    def check_like_outputs(self, name: str, given: Any, shapes: Sequence[Shape]) -> list[np.ndarray]:
        checked = []
        members = arrays.one_for_each(name, given, len(shapes), "outputs")
        for (label, member), shape, spans in zip(members, shapes, self.output_spans, strict=True):
            if spans:
                checked.append(
                    arrays.as_batch(
                        f"The steps of {label}", sequences.as_matching_steps(label, member, spans), shape[1:]
                    )
                )
                continue
            checked.append(arrays.as_batch(label, member, shape))
            if len(checked[-1]) != self.count:
                raise ShapeError(f"{label} must have {self.count} samples, as forward had, got {len(checked[-1])}.")
        return checked


def batches_of(
    inputs: Inputs, default_size: Callable[[int | None], int], size: int | None, *, in_order: bool
) -> Iterator[tuple[Any, int, int]]:
    """The rows, their count, and the capacity of a plan for them. Sequences of like length go together.

    Where it matters which samples share a batch, they go `in_order`, and by default all at once.
    """
    size = (inputs.count if in_order else None) if size is None else checks.integer("batch_size", size)
    lengths = inputs.lengths
    if lengths is None:
        batch = min(inputs.count, size or default_size(None))
        for start in range(0, inputs.count, batch):
            yield slice(start, start + batch), min(batch, inputs.count - start), capacity_for(batch)
        return
    order = np.arange(inputs.count) if in_order else np.argsort(-lengths, kind="stable")
    while len(order):
        steps = int(steps_for(lengths[order[: size if in_order else 1]].max()))
        batch = min(inputs.count, size or default_size(steps))
        rows, order = order[:batch], order[batch:]
        yield rows, len(rows), capacity_for(batch)


def check_values(name: str, array: np.ndarray, limit: int | None, dtype: np.dtype | None) -> None:
    """Indices below `limit`; or else numbers that are finite in `dtype`, if that is given."""
    if limit is not None:
        arrays.require_indices(name, array, limit, "embedding indices")
    elif dtype:
        arrays.require_finite(name, array, dtype)


def check_type(name: str, array: np.ndarray, dtype: DType) -> None:
    """An input of integers or truth values may come in any number type, but must hold nothing else."""
    if dtype is DType.BOOL:
        arrays.require_indices(name, array, 2, "truth values")
    elif dtype is DType.INT64 and not np.can_cast(array.dtype, np.int64):
        with np.errstate(invalid="ignore"):
            is_wrong = array.astype(np.int64) != array
        if is_wrong.any():
            raise DataError(
                f"{name} must hold whole numbers that fit int64, but {arrays.first_of(name, array, is_wrong)}."
            )
        if array.dtype.kind == "f" and (is_large := np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)).any():
            raise DataError(
                f"{arrays.first_of(name, array, is_large)}, which {array.dtype} may have rounded. Give an int64 array."
            )


def check_inputs(
    timeline: Timeline,
    limits: Sequence[int | None],
    dtype: np.dtype | None,
    name: str,
    x: Any,
    lengths: Any,
    in_steps: bool,
) -> Inputs:
    """Sequences get spans if their lengths may differ, and always with `in_steps`."""
    members = arrays.one_for_each(name, x, len(timeline.inputs), "inputs")
    nodes = timeline.inputs
    in_steps = in_steps or timeline.is_open or lengths is not None
    in_steps = in_steps or any(
        _is_shorter(member, node.shape)
        for (_, member), node in zip(members, nodes, strict=True)
        if node in timeline.sequences and (timeline.has_sequences or len(node.shape) == 2)
    )
    if in_steps:
        timeline.require(
            TimeUse.ALL_STEPS, "Sequences of different lengths", "Sum them up with a recurrent layer or GlobalAvgPool."
        )
    is_per_input = len(nodes) > 1 and isinstance(lengths, list | tuple) and not any(map(np.isscalar, lengths))
    own_lengths = (
        [each for _, each in arrays.one_for_each("lengths", lengths, len(nodes), "inputs")]
        if is_per_input
        else [lengths] * len(nodes)
    )
    checked: list[tuple[np.ndarray, Spans | None]] = []
    for (label, member), node, limit, own in zip(members, nodes, limits, own_lengths, strict=True):
        if in_steps and node in timeline.sequences:
            checked.append(_check_sequences(label, member, own, node.shape, limit, dtype))
        elif is_per_input and own is not None:
            raise ShapeError(f"{label} is not a sequence of any length, so its entry in lengths must be None.")
        else:
            checked.append((arrays.as_batch(label, member, node.shape), None))
            check_values(label, checked[-1][0], limit, dtype)
        check_type(label, checked[-1][0], node.dtype)
    rows = [
        (label, spans.lengths if spans else array) for (label, _), (array, spans) in zip(members, checked, strict=True)
    ]
    arrays.require_same_length(rows)
    spans = [each for _, each in checked]
    of_outputs: Any = output_spans(timeline, spans) if in_steps else [None] * len(timeline.outputs)
    return Inputs([array for array, _ in checked], spans, of_outputs, len(rows[0][1]))


def _is_shorter(given: Any, shape: Shape) -> bool:
    """Whether it lists sequences of which some have fewer steps than the fixed shape."""
    is_list = not isinstance(given, np.ndarray) or given.dtype == object
    return (
        is_list
        and sequences.is_list_of_sequences(given)
        and any(operator.length_hint(each) < shape[0] for each in given)
    )


def _check_sequences(
    name: str, given: Any, lengths: Any, shape: Shape, limit: int | None, dtype: np.dtype | None
) -> tuple[np.ndarray, Spans]:
    steps, spans = sequences.as_steps(name, given, lengths)
    most = shape[0] or np.inf
    if steps.shape[1:] != shape[1:] or (spans.padded_to or spans.lengths.max()) > most:
        if spans.padded_to:
            got = (len(spans.lengths), spans.padded_to, *steps.shape[1:])
            raise ShapeError(
                f"{name} must have shape {arrays.describe_batch(shape)}, got {got}.{arrays.hint(got, shape)}"
            )
        index = np.argmax(spans.lengths > most)
        hint = " Add the last axis with [:, None]." if (*steps.shape[1:], 1) == shape[1:] else ""
        raise ShapeError(
            f"The network takes sequences of {shape}, but {name}[{index}] is "
            f"{(int(spans.lengths[index]), *steps.shape[1:])}.{hint}"
        )
    spans.checked(name, lambda label, part: check_values(label, steps[part], limit, dtype))
    return steps, spans


def output_spans(timeline: Timeline, spans: Sequence[Spans | None]) -> list[Spans | None]:
    lengths = timeline.output_lengths([each and each.lengths for each in spans])
    padded, is_padded = (
        [each and np.array([each.padded_to]) for each in spans],
        all(each.padded_to for each in spans if each),
    )
    sizes = timeline.output_lengths(padded, with_padding=True) if is_padded else [None] * len(lengths)
    return [
        None if own is None else Spans.in_a_row(own, None if size is None else int(size[0]))
        for own, size in zip(lengths, sizes, strict=True)
    ]
