"""Embedding."""

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.compile import formula
from jitnet.core.errors import ArgumentError
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, elementwise, embedding, sensitivities
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Backward, Layer
from jitnet.ops.calls import label
from jitnet.ops.functions.indexing import checked_indices
from jitnet.ops.nodes import Node


@LAYERS.register("embedding")
class Embedding(Layer):
    """A learned row of `size` values for each whole number below `vocabulary`: (...) to (..., size).

    Args:
        sparse: Let an optimizer's step touch only the rows that were looked up. The others keep their moments and
            do not decay.
        padding_idx: A row that starts at zero and gets no gradient.
        init: The standard deviation of the first values, or the name of an initializer.
    """

    axes_mixed = 0

    def __init__(
        self,
        vocabulary: int,
        size: int,
        *,
        sparse: bool = False,
        padding_idx: int | None = None,
        init: float | str = 1.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.vocabulary = checks.integer("vocabulary", vocabulary)
        self.size = checks.integer("size", size)
        self.sparse = checks.flag("sparse", sparse)
        if padding_idx is not None and checks.integer("padding_idx", padding_idx, -vocabulary) >= vocabulary:
            raise ArgumentError(f"padding_idx must be below the vocabulary, {vocabulary}, got {padding_idx}.")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % self.vocabulary
        self.init = initializers.check_name(init) if isinstance(init, str) else checks.not_negative("init", init)
        if self.vocabulary > 2**24:
            raise ArgumentError(f"vocabulary can be at most 2²⁴, which float32 still counts to, got {vocabulary}.")

    @property
    def _index_limit(self) -> int:
        return self.vocabulary

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0], self.size)

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        """Indices that come straight from a network's input are checked before the plan runs, and others in it."""
        source = indices = inputs[0]
        while source.layer and source.layer._only_rearranges:
            source = source.inputs[0]
        if source.layer:
            whose = f"layer {self.name!r} (Embedding)"
            indices = label(checked_indices(indices, self.vocabulary, whose), inputs, whose)
        return Node(self, (indices,), shape)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.vocabulary, self.size), self._first_rows, is_sparse=self.sparse)}

    def _first_rows(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        if isinstance(self.init, str):
            rows = initializers.Named(self.init, self.size, self.vocabulary)(rng, shape)
        else:
            rows = initializers.standard_normal(rng, shape)
            rows *= self.init
        if self.padding_idx is not None:
            rows[self.padding_idx] = 0
        return rows

    def _learning(self, plan: Plan, x: Tensor) -> Tensor:
        """The indices, with -1 for those that get no gradient."""
        if self.padding_idx is None:
            return x
        indices = plan.tensor(x.shape)
        plan.each(elementwise.activate(_unless_padding), x, indices, (float(self.padding_idx),))
        return indices

    def _trace_jacobians(self, plan: Plan, x: Tensor, jacobian: Tensor) -> list[ParameterJacobian]:
        chosen = plan.tensor((self.vocabulary,))
        plan.each(sensitivities.one_hot, self._learning(plan, x), chosen)
        return [ParameterJacobian(self._parameters["weight"], jacobian, chosen)]

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        weight, y = self._parameters["weight"], plan.tensor(self._output_shape(x.shape))
        plan.each(embedding.look_up, x, weight.value, y)

        def backward(dy: Tensor) -> list[None]:
            if weight.trainable:
                self._trace_gradient(plan, weight, self._learning(plan, x), plan.lengths_of(x), dy)
            return [None]

        return y, backward

    def _trace_gradient(self, plan: Plan, weight: Parameter, indices: Tensor, lengths: Tensor, dy: Tensor) -> None:
        if self.sparse and lists_rows(plan):
            used = plan.store.used_rows(weight)
            if weight not in plan.notes:  # its first use
                plan.notes[weight] = used
                plan.defer(embedding.clear_used_rows, 1, used, weight.gradient)
            plan.defer(
                embedding.add_to_used_rows,
                1,
                indices,
                lengths,
                indices.shape[0] if indices.shape else 1,
                dy,
                used,
                weight.gradient,
            )
            return
        if self.sparse and plan.can_run(embedding.add_to_used_rows):
            plan.defer(copies.fill, 1, float(embedding.UNLISTED), plan.store.used_rows(weight)[0, :1])
        is_small = weight.size < plan.share * dy.size // 4
        if is_small or weight in plan.shared or not plan.can_run(embedding.table_gradient_rows):
            plan.each(embedding.add_table_gradient, indices, dy, plan.gradient_sums(weight))
        else:
            plan.defer(embedding.table_gradient_rows, self.vocabulary, HERE, indices, dy, weight.gradient)


@formula
def _unless_padding(index: float, padding: float) -> float:
    return -1.0 if index == padding else index


def lists_rows(plan: Plan) -> bool:
    """Whether a sparse table's gradient is that of one pass here, which notes the rows as it goes."""
    return plan.can_run(embedding.add_to_used_rows) and plan.carry is None and plan.ranks.size == 1
