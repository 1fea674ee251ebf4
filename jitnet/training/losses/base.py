"""What all losses share. Each is a mean: with weights, the weighted sum divided by the sum of the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from jitnet.compiler.compilation import Compilation
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, DataError, ShapeError
from jitnet.core.options import FixedOptions, as_call, options_of, overrides
from jitnet.core.ranks import ALONE, Ranks
from jitnet.core.registry import Registry
from jitnet.core.threads import get_threads
from jitnet.data import arrays
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan_cache import PlanCache, capacity_for
from jitnet.ir.nodes import Node, placeholder
from jitnet.primitives.losses import PythonLoss
from jitnet.training.losses.head import Head
from jitnet.training.losses.on_nodes import mean_on_nodes
from jitnet.training.losses.targets import Targets, check_weights

LOSSES: Registry["Loss"] = Registry("loss")


class Loss(FixedOptions, ABC):
    """Compares an output with its targets. One of your own can be a plain function, or a `jitnet.loss`."""

    _link: ClassVar[str | None] = None  # the activation that is part of the loss: "softmax" or "sigmoid"
    _classifies: ClassVar[bool] = False
    _joins_positions: ClassVar[bool] = False  # so that it needs all the steps of a sequence at once
    _ignored: int | None = None  # a class index that gets a weight of zero

    def __init__(self) -> None:
        self._plans: PlanCache[_LossPlan] = PlanCache(4)

    def _link_for(self, outputs: int) -> str | None:
        return self._link

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        """The unreduced loss: a term for each value, or for each position."""
        raise NotImplementedError

    def _check_output(self, shape: Shape) -> None:
        """Raise if outputs of this shape make no sense for the loss."""

    @abstractmethod
    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        """The targets as a matrix with a row for each sample: int32 for class indices, or else floats."""

    def _check_values(self, name: str, y: np.ndarray, dtype: np.dtype) -> None:
        arrays.require_finite(name, y, dtype)

    def _as_floats(self, name: str, y: np.ndarray, dtype: np.dtype, ranks: Ranks) -> np.ndarray:
        """For targets of the output's shape, which may be as large as the inputs."""
        if not ranks.vouch_for(y, lambda share: self._check_values(name, share, dtype)):
            self._check_values(name, y, dtype)
        return arrays.as_matrix(y, dtype)

    @property
    def _is_in_python(self) -> bool:
        return overrides(self, Loss, "value_and_grad")

    def _terms_for_training(self) -> Callable[..., Node] | None:
        """What a `Head` makes the terms with."""
        if self._is_in_python:
            return lambda output, target, weights: PythonLoss(self.value_and_grad)(output, target)
        return self._terms

    def _options(self) -> dict[str, Any]:
        return options_of(self)

    def _prepare(
        self, name: str, y: Any, sample_weight: Any, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> Targets:
        """Check targets and weights for an output of `shape`. A target whose weight is zero may be anything."""
        values = arrays.as_numbers(name, y)
        if values.ndim == 0 or len(values) == 0:
            raise DataError(f"{name} must hold one target for each sample, got shape {values.shape}.")
        if sample_weight is None and self._ignored is None:
            return Targets(self._check_targets(name, values, shape, dtype, ranks), None)
        sample_weight = np.ones(len(values)) if sample_weight is None else sample_weight
        weights = check_weights(sample_weight, name, len(values), shape, dtype)
        return self._prepare_weighted(name, values, weights, shape, dtype, ranks)

    def _prepare_weighted(
        self, name: str, values: np.ndarray, weights: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> Targets:
        if self._ignored is not None and values.shape[1:] in (shape[:-1], (*shape[:-1], 1)):
            is_counted = (values != self._ignored).reshape(len(values), *shape[:-1])
            weights = weights.reshape(weights.shape + (1,) * (is_counted.ndim - weights.ndim)) * is_counted
        if not weights.all() and values.shape[: weights.ndim] == weights.shape:
            counts = (weights != 0).reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
            stand_in = 1 / shape[-1] if self._link_for(shape[-1]) == "softmax" and values.shape[1:] == shape else 0
            values = np.where(counts, values, stand_in)
        return Targets(self._check_targets(name, values, shape, dtype, ranks), weights.reshape(len(weights), -1))

    def _check_one(self, name: str, y: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """The target of one sample, as a row of `_check_targets`."""
        return self._check_targets(name, arrays.as_numbers(name, y)[None], shape, dtype)[0]

    def value_and_grad(self, output: Any, y: Any, sample_weight: Any = None) -> tuple[float, np.ndarray]:
        """The loss of a batch, and its gradient by the output."""
        given = arrays.as_numbers("output", output)
        if given.ndim < 2 or given.size == 0:
            raise ShapeError(f"output must have shape (n, outputs) with at least one value, got {given.shape}.")
        shape = given.shape[1:]
        dtype = np.dtype(np.float32 if given.dtype == np.float32 else np.float64)
        arrays.require_finite("output", given, dtype)
        self._check_output(shape)
        targets = self._prepare("y", y, sample_weight, shape, dtype)
        arrays.require_same_length([("output", given), ("y", targets.values)])
        capacity = capacity_for(len(given))
        key = (capacity, shape, dtype, targets.kind, get_threads())
        with self._plans.borrow(key, lambda: _LossPlan(self, capacity, shape, dtype, targets)) as plan:
            return plan.run(given, targets)

    def __call__(self, output: Any, y: Any, sample_weight: Any = None) -> Any:
        """The mean: a number for arrays, and inside a loss function a node."""
        if not isinstance(output, Node):
            return self.value_and_grad(output, y, sample_weight)[0]
        if self._is_in_python:
            raise ArgumentTypeError(f"{self!r} has a value_and_grad of its own, so it takes arrays and not nodes.")
        return mean_on_nodes(self, output, y, sample_weight)

    def __repr__(self) -> str:
        return as_call(self)


class _LossPlan:
    """A loss by itself, outside a trainer's step."""

    def __init__(self, loss: Loss, capacity: int, shape: Shape, dtype: np.dtype, like: Targets) -> None:
        output, self._rows = placeholder(shape), np.arange(capacity)
        head = self._head = Head(loss._terms, output, like)
        seeds, store = [(head.weighted, head.weighted)], ParameterStore([], dtype)
        compilation = Compilation(store, capacity, [head.weighted], training=False, seeds=seeds, by_inputs=[output])
        plan = compilation.plan
        self._output = plan.expose(compilation.new_input(output))
        head.lower(compilation, like, self._rows, steps=1, halts=False)
        self._gradient = plan.expose(compilation.backward([output])[0] or plan.zeros(shape))
        plan.run_deferred()
        (self._program,) = plan.link()
        self.nbytes = plan.nbytes

    def run(self, output: np.ndarray, targets: Targets) -> tuple[float, np.ndarray]:
        head, count = self._head, len(output)
        self._output[:count] = output
        head.point_at(targets)
        divisors = head.divisors(targets, self._rows[:count], 1)
        head.scale_by(1.0, divisors, 1)
        self._program.run(count)
        head.point_at(None)
        return float(head.totals[0] / divisors[0]), self._gradient[:count].copy()


LossLike = Loss | str | Mapping[str, Any] | Callable[..., Any]
