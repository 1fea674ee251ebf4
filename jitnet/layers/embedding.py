"""Embeddings of tokens and of positions."""

import functools
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.compile import formula
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, elementwise, embedding, sensitivities
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Backward, Expression, InOps, Layer
from jitnet.ops.calls import label
from jitnet.ops.functions.indexing import checked_indices
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.primitives.indices import Take, indices_message
from jitnet.ops.primitives.sources import Read


def _checked_init(init: float | str) -> float | str:
    return initializers.check_name(init) if isinstance(init, str) else checks.not_negative("init", init)


def _first_table(init: float | str, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    if isinstance(init, str):
        return initializers.Named(init, shape[1], shape[0])(rng, shape)
    rows = initializers.standard_normal(rng, shape)
    rows *= init
    return rows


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
        self.init = _checked_init(init)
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
            indices = label(checked_indices(indices, self.vocabulary, indices_message(whose)), inputs, whose)
        return Node(self, (indices,), shape)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.vocabulary, self.size), self._first_rows, is_sparse=self.sparse)}

    def _first_rows(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        rows = _first_table(self.init, rng, shape)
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


@LAYERS.register("unembedding")
class Unembedding(InOps):
    """x Wᵀ, where W is an earlier `Embedding`'s table: (..., size) to (..., vocabulary). The two share that weight.

    `embedding` is that layer or its name. It may be left out if there is only one.
    """

    axes_mixed = 1

    def __init__(self, embedding: Embedding | str | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(embedding, Embedding | str | None):
            raise ArgumentTypeError(f"embedding must be an Embedding or its name, got {embedding!r}.")
        self._partner: Any = embedding

    @property
    def embedding(self) -> str | None:
        return self._partner.name if isinstance(self._partner, Layer) else self._partner

    def _connect(self, inputs: tuple[Node, ...]) -> None:
        earlier = {node.layer for node in in_order(inputs) if isinstance(node.layer, Embedding)}
        found = [each for each in earlier if self._partner in (None, each, each.name)]
        if len(found) != 1:
            which = f" named {self.embedding!r}" if self.embedding else ""
            raise ShapeError(f"it needs one Embedding{which} before it, and found {len(found)}.")
        if found[0].sparse:
            raise ShapeError("it would use every row of a sparse Embedding. Leave sparse out.")
        self._partner = found[0]

    def _output_shape(self, *shapes: Shape) -> Shape:
        if shapes[0][-1] != self._partner.size:
            raise ShapeError(f"the embedding's size is {self._partner.size}.")
        return (*shapes[0][:-1], self._partner.vocabulary)

    def _equivalent(self, x: Node) -> Node:
        return x @ Read(self._partner._parameters["weight"])().T


@LAYERS.register("position_embedding")
class PositionEmbedding(Expression):
    """Adds a learned row to each step of (steps, features), for up to `length` steps. `init` is as in `Embedding`."""

    def __init__(self, length: int, *, init: float | str = 0.02, name: str | None = None) -> None:
        super().__init__(name=name)
        self.length, self.init = checks.integer("length", length), _checked_init(init)

    def _check(self, *shapes: Shape) -> None:
        if len(shapes[0]) != 2 or shapes[0][1] is None or (shapes[0][0] or 0) > self.length:
            raise ShapeError(f"it needs (steps, features), with at most {self.length} steps.")

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.length, shapes[0][-1]), functools.partial(_first_table, self.init))}

    def _equivalent(self, x: Node, weight: Node) -> Node:
        message = f"A sequence is longer than the {self.length} steps of layer {self.name!r} (PositionEmbedding)."
        return x + Take(1)(weight[None], checked_indices(ops.positions(x, 1), self.length, message))


@formula
def _unless_padding(index: float, padding: float) -> float:
    return -1.0 if index == padding else index


def lists_rows(plan: Plan) -> bool:
    """Whether a sparse table's gradient is that of one pass here, which notes the rows as it goes."""
    return plan.can_run(embedding.add_to_used_rows) and plan.carry is None and plan.ranks.size == 1
