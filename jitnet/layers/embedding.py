"""Embeddings of tokens and of positions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node, in_order, placeholder
from jitnet.ir.primitive import before_reshaping
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Layer
from jitnet.ops.functions.indexing import checked_indices
from jitnet.primitives.indices import Take, indices_message
from jitnet.primitives.lookup import Lookup
from jitnet.primitives.sources import Read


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

    def _forward(self, indices: Node, weight: Node) -> Node:
        # Indices that come straight from a network's input are checked before the plan runs, and others within it.
        if before_reshaping(indices).op is not None:
            indices = checked_indices(indices, self.vocabulary, indices_message(f"layer {self.name!r} (Embedding)"))
        return Lookup(self.padding_idx)(indices, weight)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.vocabulary, self.size), self._first_rows, is_sparse=self.sparse)}

    def _first_rows(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        rows = _first_table(self.init, rng, shape)
        if self.padding_idx is not None:
            rows[self.padding_idx] = 0
        return rows


@LAYERS.register("unembedding")
class Unembedding(Layer):
    """x Wᵀ, where W is an earlier `Embedding`'s table: (..., size) to (..., vocabulary). The two share that weight.

    `embedding` is that layer or its name. It may be left out if there is only one.
    """

    axes_mixed, _partner_option = 1, "embedding"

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

    def _check(self, *inputs: Node) -> None:
        if inputs[0].shape[-1] != self._partner.size:
            raise ShapeError(f"the embedding's size is {self._partner.size}.")

    def _output_like(self, inputs: Sequence[Node]) -> Node:
        return placeholder((*inputs[0].shape[:-1], self._partner.vocabulary))

    def _forward(self, x: Node) -> Node:
        return x @ Read(self._partner._parameters["weight"])().T


@LAYERS.register("position_embedding")
class PositionEmbedding(Layer):
    """Adds a learned row to each step of (steps, features), for up to `length` steps. `init` is as in `Embedding`."""

    def __init__(self, length: int, *, init: float | str = 0.02, name: str | None = None) -> None:
        super().__init__(name=name)
        self.length, self.init = checks.integer("length", length), _checked_init(init)

    def _check(self, *inputs: Node) -> None:
        if len(shape := inputs[0].shape) != 2 or shape[1] is None or (shape[0] or 0) > self.length:
            raise ShapeError(f"it needs (steps, features), with at most {self.length} steps.")

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter((self.length, shapes[0][-1]), functools.partial(_first_table, self.init))}

    def _forward(self, x: Node, weight: Node) -> Node:
        message = f"A sequence is longer than the {self.length} steps of layer {self.name!r} (PositionEmbedding)."
        return x + Take(1)(weight[None], checked_indices(ops.positions(x, 1), self.length, message))
