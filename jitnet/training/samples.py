"""Checked data for `fit` and `evaluate`."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.compiler.lowering import storage_of
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, DataError
from jitnet.core.ranks import ALONE, Ranks
from jitnet.data import arrays, sequences, splits
from jitnet.data.sequences import Spans
from jitnet.ir.primitive import TimeUse
from jitnet.networks.inputs import Inputs, check_inputs, check_values, output_spans
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.given_targets import Given, check_given, for_metrics, head_targets
from jitnet.training.loss_graph import LossGraph
from jitnet.training.losses.base import Loss
from jitnet.training.losses.functions import FunctionLoss
from jitnet.training.losses.targets import Targets, check_step_weights
from jitnet.training.objective import Objective


@dataclass(frozen=True)
class Samples:
    """Matrices with a row for each sample, and the rows that belong to this set: a split copies no data.

    An input that has spans has a row for each step.
    """

    graph: LossGraph
    inputs: list[np.ndarray]
    spans: list[Spans | None]
    targets: list[Targets]  # weighted as the loss is
    metric_weights: list[np.ndarray | None]  # the same without class weights
    rows: np.ndarray
    lengths: np.ndarray | None = None  # of each sample's longest input
    mean_weights: Sequence[float] = ()  # for each output, of the set that `fit` trains on
    given: Sequence[Given] = ()  # to the loss functions

    def at(self, rows: np.ndarray) -> "Samples":
        return Samples(
            self.graph, self.inputs, self.spans, self.targets, self.metric_weights, rows, self.lengths,
            self.mean_weights, self.given,
        )  # fmt: skip

    @property
    def every_target(self) -> list[Targets]:
        return [*self.targets, *(each.targets for each in self.given)]

    @property
    def kind(self) -> Hashable:
        return self.graph, *(x.dtype for x in self.inputs), *(each.kind for each in self.every_target)


def check_samples(
    net: Network,
    objective: Objective,
    x: Any,
    y: Any,
    weights: Any,
    lengths: Any,
    prefix: str,
    in_steps: bool,
    ranks: Ranks = ALONE,
) -> Samples:
    inputs, losses = _check_own_share(net, x, lengths, f"{prefix}x", in_steps, ranks), objective.losses
    if y is None and objective.needs_targets:
        raise ArgumentTypeError(f"{prefix}y is missing. To learn to reproduce the input, pass it as y too.")
    named = arrays.one_for_each(
        f"{prefix}y", [None] * len(losses) if y is None and losses[1:] else y, len(losses), "outputs"
    )
    is_per_output = len(losses) > 1 and isinstance(weights, list | tuple) and not np.isscalar(weights[0])
    if is_per_output:
        weights = [each for _, each in arrays.one_for_each("sample_weight", weights, len(losses), "outputs")]
    each_weights = weights if is_per_output else [weights] * len(losses)
    rows, shapes, given = np.arange(inputs.count), internals_of(net).output_shapes, list[Given]()
    for index, loss in enumerate(losses):
        if isinstance(loss, FunctionLoss):
            outputs = {index: shapes[index]} if losses[1:] else dict(enumerate(shapes))
            given += check_given(loss, index, *named[index], inputs, outputs, net.dtype)
    is_padded = any(inputs.spans)
    graph = objective.graph_for(tuple(each.form for each in given), is_padded)
    if ranks.size > 1:
        graph.timeline.require_separate_samples("Training over MPI")
    if in_steps:
        graph.timeline.require(TimeUse.PAST, "Truncation or RTRL", "Let the loss give a value for each step.")
    elif is_padded:
        graph.timeline.require(TimeUse.ALL_STEPS, "Sequences of different lengths", "Sum or average over time.")
    has_own_spans = is_padded and objective.has_functions
    every_spans = output_spans(graph.timeline, inputs.spans) if has_own_spans else inputs.output_spans
    targets = []
    for index, (loss, (name, own), weight) in enumerate(zip(losses, named, each_weights, strict=True)):
        shape, spans = graph.timeline.outputs[index].shape, every_spans[index]
        if isinstance(loss, FunctionLoss):
            head = head_targets(
                loss, weight, None if graph.is_one_for_all[index] else shape, spans, len(rows), net.dtype
            )
            if objective.metrics[index]:
                compared = [each for each in given if each.form.loss == index]
                head = for_metrics(head, compared, shapes[index], inputs.output_spans[index], objective.metrics[index])
            targets.append(head)
        elif spans:
            targets.append(_check_step_targets(loss, name, own, weight, spans, shape[1:] or (1,), net.dtype))
        elif sequences.is_ragged(own):
            raise DataError(
                f"{name} holds sequences, but the output is not one. Give the last recurrent layer "
                "return_sequences=True."
            )
        else:
            targets.append(loss._prepare(name, own, weight, shape or (1,), net.dtype, ranks))
            arrays.require_same_length([(f"{prefix}x", rows), (name, targets[-1].values)])
    matrices = [
        (arrays.as_matrix if spans else arrays.as_rows)(each, storage_of(node.dtype, net.dtype))
        for each, spans, node in zip(inputs.arrays, inputs.spans, graph.timeline.inputs, strict=True)
    ]
    metric_weights = [each.weights for each in targets]
    return Samples(graph, matrices, inputs.spans, targets, metric_weights, rows, inputs.lengths, (), given)


def _check_own_share(net: Network, x: Any, lengths: Any, name: str, in_steps: bool, ranks: Ranks) -> Inputs:
    """Each rank reads only its share of the values, unless there is a bad one to point out."""
    if ranks.size > 1:
        inputs = check_inputs(
            internals_of(net).timeline, [None] * len(internals_of(net).index_limits), None, name, x, lengths, in_steps
        )
        if all(
            ranks.vouch_for(array, functools.partial(check_values, name, limit=limit, dtype=net.dtype))
            for array, limit in zip(inputs.arrays, internals_of(net).index_limits, strict=True)
        ):
            return inputs
    return internals_of(net).check_inputs(x, lengths, name=name, in_steps=in_steps)


def _check_step_targets(
    loss: Loss, name: str, y: Any, given_weights: Any, spans: Spans, shape: Shape, dtype: np.dtype
) -> Targets:
    values = sequences.as_matching_steps(name, y, spans)
    weights = check_step_weights(given_weights, name, spans, shape, dtype)
    targets = spans.checked(
        name, lambda label, part: loss._prepare_weighted(label, values[part], weights[part], shape, dtype)
    )
    return replace(targets, spans=spans)


def _classes(targets: Targets, loss: Loss, outputs: int) -> np.ndarray | None:
    """The class at each position of each sample, if there is just one."""
    if targets.values.dtype == np.int32:
        return targets.values
    if not loss._classifies or (loss._link_for(outputs) == "sigmoid" and outputs > 1):
        return None
    values = targets.values.reshape(len(targets.values), -1, outputs)
    return values.argmax(2) if outputs > 1 else (values[..., 0] > 0.5).astype(np.int64)


def hold_out(
    samples: Samples, net: Network, loss: Loss, fraction: Any, split: str, groups: Any, rng: np.random.Generator
) -> tuple[Samples, Samples]:
    """The training and the validation part. In place of a fraction there may be the rows themselves."""
    count = len(samples.rows)
    if not np.isscalar(fraction):
        parts = splits.split_at_rows(count, fraction)
    else:
        classes = _classes(samples.targets[0], loss, (internals_of(net).output_shapes[0] or (1,))[-1])
        has_labels = classes is not None and classes.shape[1] == 1 and not samples.targets[0].spans
        parts = splits.choose_split(count, fraction, split, groups, rng, classes[:, 0] if has_labels else None)  # type: ignore[index]
    return samples.at(parts[0]), samples.at(parts[1])


class ClassWeights:
    """Multiplies each sample's weight by its class's. "balanced" gives each class the same total in `training`."""

    def __init__(self, net: Network, losses: Sequence[Loss], given: Any, training: Samples | None) -> None:
        self._dtype, self._losses, self._outputs = net.dtype, losses, (internals_of(net).output_shapes[0] or (1,))[-1]
        count = max(self._outputs, 2)
        if isinstance(given, str):
            checks.choice("class_weight", given, ("balanced",))
            assert training
            (classes, own), rows = self._classes_and_weights(training), training.targets[0].rows_of(training.rows)
            totals = np.bincount(classes[rows].ravel(), own[rows].ravel(), count)
            self._table = totals.sum() / np.count_nonzero(totals) / np.where(totals == 0, np.inf, totals)
            return
        is_mapping = isinstance(given, Mapping)
        listed = given if is_mapping else dict(enumerate(arrays.as_numbers("class_weight", given).flat))
        if not set(listed) <= set(range(count)) or (not is_mapping and len(listed) != count):
            raise ArgumentError(
                f"class_weight must have a weight for each of the classes 0 to {count - 1}, got {given!r}."
            )
        self._table = np.array([checks.not_negative(f"class_weight[{c}]", listed.get(c, 1)) for c in range(count)])

    def _classes_and_weights(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        targets = samples.targets[0]
        classes = _classes(targets, self._losses[0], self._outputs) if len(self._losses) == 1 else None
        if classes is None:
            raise ArgumentError("class_weight needs a single output whose targets are classes. Use sample_weight.")
        return classes, np.broadcast_to(1.0 if targets.weights is None else targets.weights, classes.shape)

    def __call__(self, samples: Samples) -> Samples:
        classes, own = self._classes_and_weights(samples)
        weights = np.ascontiguousarray(self._table[classes] * own, self._dtype)
        return replace(samples, targets=[replace(samples.targets[0], weights=weights)])
