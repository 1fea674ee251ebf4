"""Embedding."""

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import embedding, sensitivities
from jitnet.layers.base import LAYERS, Backward, Layer
from jitnet.layers.initializers import standard_normal
from jitnet.ops.calls import label
from jitnet.ops.functions.indexing import checked_indices
from jitnet.ops.nodes import Node


@LAYERS.register("embedding")
class Embedding(Layer):
    """A learned row of `size` values for each whole number below `vocabulary`: (...) to (..., size)."""

    axes_mixed = 0

    def __init__(self, vocabulary: int, size: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.vocabulary = checks.integer("vocabulary", vocabulary)
        self.size = checks.integer("size", size)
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
        return {"weight": Parameter((self.vocabulary, self.size), standard_normal)}

    def _trace_jacobians(self, plan: Plan, x: Tensor, jacobian: Tensor) -> list[ParameterJacobian]:
        chosen = plan.tensor((self.vocabulary,))
        plan.each(sensitivities.one_hot, x, chosen)
        return [ParameterJacobian(self._parameters["weight"], jacobian, chosen)]

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        weight, y = self._parameters["weight"], plan.tensor(self._output_shape(x.shape))
        plan.each(embedding.look_up, x, weight.value, y)

        def backward(dy: Tensor) -> list[None]:
            if weight.trainable and (
                weight in plan.shared
                or not plan.can_run(embedding.table_gradient_rows)
                or weight.size < plan.share * y.size // 4
            ):
                plan.each(embedding.add_table_gradient, x, dy, plan.gradient_sums(weight))
            elif weight.trainable:
                plan.defer(embedding.table_gradient_rows, self.vocabulary, HERE, x, dy, weight.gradient)
            return [None]

        return y, backward
