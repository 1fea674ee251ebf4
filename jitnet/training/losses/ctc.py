"""Connectionist temporal classification (Graves et al., 2006), written in `ops.scan`."""

from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, DataError, ShapeError
from jitnet.data import arrays
from jitnet.engine.memory import round_up
from jitnet.ir.nodes import Input, Node
from jitnet.ir.sizes import BATCH, describe
from jitnet.networks.graph import Graph
from jitnet.ops.calls import as_node
from jitnet.training.losses.base import LOSSES
from jitnet.training.losses.functions import FunctionLoss
from jitnet.training.losses.on_nodes import Terms

_NEVER = -1e30  # the logarithm of zero, but finite, so that two of them can be subtracted
_LABELS_AT_A_TIME = 8  # so that a few plans serve every number of labels


def _log_of_sum(*logs: Node) -> Node:
    largest = ops.stop_gradient(ops.maximum(ops.maximum(logs[0], logs[1]), logs[-1]))
    first, *others = (ops.exp(each - largest) for each in logs)
    return largest + ops.log(sum(others, first))


def _shifted(x: Node, first: float) -> Node:
    """One place to the right, and so one longer."""
    return ops.concatenate([ops.zeros_like(x[:, :1]) + first, x], 1)


@LOSSES.register("ctc")
class CTC(FunctionLoss):
    """−log of the probability of a sample's labels over all their alignments, divided by the number of labels.

    The output has logits of (steps, classes), of which one is the `blank`. The targets are a list with each sample's
    class indices, or a matrix that is padded with −1.
    """

    _link, _joins_positions = "softmax", True

    def __init__(self, blank: int = 0) -> None:
        self.blank = checks.integer("blank", blank, 0)
        super().__init__(self._for_each_sample)

    def _for_each_sample(self, output: Any, labels: Node) -> Node:
        if not isinstance(output, Node):
            raise ArgumentTypeError("CTC takes one output. List a loss for each.")
        self._check_output(output.shape)
        if not (labels.has_batch and len(labels.dims) == 2):
            raise ShapeError(f"CTC needs labels of (batch, most labels), padded with -1, got {describe(labels.dims)}.")
        return Node(Terms(self), [output, labels], (BATCH,))

    def _check_output(self, shape: Shape) -> None:
        if len(shape) != 2 or shape[1] <= self.blank:
            raise ShapeError(f"CTC needs outputs of (steps, classes) with the blank, {self.blank}, got {shape}.")

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        logs, counts = ops.log_softmax(output), ops.sum(target >= 0, 1, keepdims=True)
        of_labels = ops.take_along_axis(logs, ops.maximum(target, 0)[:, None])
        # Two equal labels in a row need a blank between them.
        skips = ops.where(ops.equal(target, _shifted(target, -1.0)[:, :-1]), _NEVER, 0.0)

        def step(state: tuple[Node, Node], now: tuple[Node, Node]) -> Any:
            """The state has the paths that end in the blank before each label, and those that end in the label."""
            (blanks, labels), before = state, _shifted(state[1], _NEVER)
            labels = _log_of_sum(labels, blanks[:, :-1], before[:, :-1] + skips) + now[1]
            return (_log_of_sum(blanks, before) + now[0], labels), None

        never = ops.zeros_like(target) + _NEVER
        of_blank = logs[:, :, self.blank : self.blank + 1]
        (blanks, labels), _ = ops.scan(step, (_shifted(never, 0.0), never), (of_blank, of_labels))
        ends = (ops.take_along_axis(each, counts) for each in (blanks, _shifted(labels, _NEVER)))
        total = _log_of_sum(*ends)
        return (ops.where(total < _NEVER / 2, np.inf, -total) / ops.maximum(counts, 1))[:, 0]

    def _sample_targets(self, name: str, y: Any, shape: Shape, steps: np.ndarray | None) -> np.ndarray:
        if np.isscalar(y) or not all(np.ndim(each) == 1 for each in y):
            raise DataError(f"{name} must have a list of class indices for each sample.")
        padded = np.full((len(y), round_up(max([1, *map(len, y)]), _LABELS_AT_A_TIME)), -1)
        for index, given in enumerate(y):
            labels = np.trim_zeros(arrays.as_numbers(f"{name}[{index}]", given).astype(float) + 1, "b") - 1
            if len(labels):
                arrays.require_indices(f"{name}[{index}]", labels, shape[1], "class indices")
            if self.blank in labels:
                raise DataError(f"{name}[{index}] holds the blank, {self.blank}. Pad the labels with -1.")
            needed = len(labels) + np.count_nonzero(labels[1:] == labels[:-1])
            if needed > (own := shape[0] if steps is None else steps[min(index, len(steps) - 1)]):
                raise DataError(f"The labels {name}[{index}] need {needed} steps, but the output has only {own}.")
            padded[index, : len(labels)] = labels
        return padded

    @property
    def _is_in_python(self) -> bool:
        return False

    def value_and_grad(self, output: Any, y: Any, sample_weight: Any = None) -> tuple[float, np.ndarray]:
        """For an array of (samples, steps, classes), or a list of sequences. The gradient comes in the same form."""
        logits = [arrays.as_numbers("output", each) for each in output]
        shape: Any = (None, *logits[0].shape[1:])
        self._check_output(shape)
        labels = self._sample_targets("y", y, shape, np.array(list(map(len, logits))))
        inputs = [Input(shape), Input(labels.shape[1:])]
        dtype = np.float32 if logits[0].dtype == np.float32 else np.float64
        net = Graph(inputs, self._terms(inputs[0], inputs[1], None), dtype=dtype)
        weights = np.ones(len(logits)) if sample_weight is None else arrays.as_numbers("sample_weight", sample_weight)
        terms = net.forward([output, labels])
        return float(np.average(terms, weights=weights)), net.backward(weights / weights.sum())[0]

    def __call__(self, output: Any, y: Any, sample_weight: Any = None) -> Any:
        """The mean: a number for arrays, and inside a loss function a node."""
        if not isinstance(output, Node):
            return self.value_and_grad(output, y, sample_weight)[0]
        terms = self._for_each_sample(output, as_node(y))
        return ops.mean(terms) if sample_weight is None else ops.sum(terms * sample_weight) / ops.sum(sample_weight)

    def __repr__(self) -> str:
        return f"CTC(blank={self.blank})"
