"""The targets of loss functions, which may be any arrays, and what the losses' heads then weigh."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, DataError, ShapeError
from jitnet.data import arrays, sequences
from jitnet.data.sequences import Spans
from jitnet.networks.inputs import Inputs
from jitnet.training.loss_graph import TargetForm
from jitnet.training.losses.functions import FunctionLoss
from jitnet.training.losses.targets import Targets, check_step_weights, check_weights
from jitnet.training.metrics import Metric


class Given(NamedTuple):
    name: str
    form: TargetForm
    targets: Targets


def check_given(
    loss: FunctionLoss, index: int, name: str, y: Any, inputs: Inputs, outputs: Mapping[int, Shape], dtype: np.dtype
) -> list[Given]:
    """For the loss numbered `index`, which takes those `outputs`. NaN is left for the function to mask."""
    if y is None:
        if loss._needs_targets:
            raise ArgumentTypeError(f"{name} is missing, and the loss function {loss!r} takes targets.")
        return []
    if not loss._takes_targets:
        raise ArgumentTypeError(f"The loss function {loss!r} takes only the outputs, so leave {name} out.")
    timed = [output for output in outputs if inputs.output_spans[output]]
    first = next(iter(outputs))
    spans = inputs.output_spans[first]
    if (known := loss._sample_targets(name, y, outputs[first], spans.lengths if spans else None)) is not None:
        y, timed = known, []
    members = [(f"{name}[{place}]", each) for place, each in enumerate(y)] if _are_several(y, inputs) else [(name, y)]
    checked = []
    for place, (label, member) in enumerate(members):
        candidates = sorted(timed, key=lambda output: output != place)
        steps_of = next((each for each in candidates if _has_steps(member, inputs.output_spans[each])), None)
        if spans := None if steps_of is None else inputs.output_spans[steps_of]:
            values = sequences.as_matching_steps(label, member, spans)
        else:
            values = np.atleast_1d(arrays.as_numbers(label, member))
            if len(values) != inputs.count or not values.size:
                raise ShapeError(f"{label} must have {inputs.count} samples, as the input has, got {values.shape}.")
        targets = Targets(arrays.as_matrix(values, dtype), None, spans)
        checked.append(Given(label, TargetForm(index, values.shape[1:], steps_of), targets))
    return checked


def _are_several(y: Any, inputs: Inputs) -> bool:
    """As opposed to one list with an entry for each sample."""
    if not (isinstance(y, list | tuple) and all(operator.length_hint(each) == inputs.count for each in y)):
        return False
    are_arrays = all(hasattr(each, "__array__") for each in y) and not any(inputs.output_spans)
    return len(y) != inputs.count or isinstance(y, tuple) or are_arrays


def _has_steps(y: Any, spans: Spans | None) -> bool:
    assert spans
    if sequences.is_list_of_sequences(y):
        return sequences.is_ragged(y) or len(y[0]) in (spans.padded_to, spans.lengths.max())
    return np.shape(y)[1:2] == (spans.padded_to or spans.lengths.max(),)


def head_targets(
    loss: FunctionLoss, weights: Any, shape: Shape | None, spans: Spans | None, count: int, dtype: np.dtype
) -> Targets:
    """Only weights, for terms of `shape`, which is None if the batch has but one."""
    if weights is not None and shape is None:
        raise ArgumentError(f"sample_weight needs a value for each sample, but {loss!r} gives one for the batch.")
    checked: np.ndarray | None
    if spans:
        checked = check_step_weights(weights, "the loss", spans, (*(shape or ())[1:], 1), dtype)
    else:
        checked = None if weights is None else check_weights(weights, "the loss", count, (*(shape or ()), 1), dtype)
    rows = count if checked is None else len(checked)
    return Targets(np.zeros((rows, 0), dtype), None if checked is None else checked.reshape(rows, -1), spans)


def for_metrics(
    head: Targets, given: Sequence[Given], shape: Shape, spans: Spans | None, metrics: Sequence[Metric]
) -> Targets:
    """With the first target's values, for an output of `shape` that has these spans."""
    if not given:
        raise ArgumentError("Metrics compare the output with a target, and there is none.")
    (name, form, targets), own = given[0], (shape[1:] if spans else shape) or (1,)
    lengths: list[Any] = [each and each.lengths for each in (spans, head.spans, targets.spans)]
    is_index = own[-1] > 1 and form.shape in (own[:-1], (*own[:-1], 1))
    if not (is_index or own in (form.shape, (*form.shape, 1))) or not all(
        np.array_equal(lengths[0], each) for each in lengths
    ):
        raise ShapeError(
            f"Metrics compare the output, of {shape}, with {name}, which must have that shape or hold class indices. "
            "For sequences, the loss function must also give values for each step."
        )
    try:
        if is_index:
            meaning = f"a value for each of the {own[-1]} outputs that the metrics compare it with, or class indices"
            arrays.require_indices(name, targets.values, own[-1], meaning)
    except DataError:
        if not all(metric.is_function for metric in metrics):
            raise
        is_index = False  # a function knows what its outputs mean, such as a mean and a variance
    return replace(head, values=targets.values.astype(np.int32) if is_index else targets.values)


def blame_targets(given: Sequence[Given], rows: np.ndarray) -> None:
    """After a loss that is not finite on these samples."""
    for name, _, targets in given:
        for row in rows:
            if not np.isfinite(targets.values[targets.rows_of(np.array([row]))]).all():
                raise DataError(
                    f"The loss is not finite, and {name}[{row}] holds NaN or infinity. To leave out missing targets, "
                    "use ops.where(ops.isnan(target), 0, ...) in the loss function."
                )
