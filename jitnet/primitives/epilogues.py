"""A primitive that adds a bias, applies ReLU, or both, as it writes its result."""

from dataclasses import dataclass
from typing import Any

from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, Primitive
from jitnet.ir.sizes import Dims
from jitnet.primitives.site import Site
from jitnet.products.base import Epilogue


@dataclass(frozen=True)
class WithEpilogue(Primitive):
    """Its operands are the producer's, followed by the bias if it has one. Only the fusion pass makes it."""

    producer: Primitive
    has_bias: bool = False
    has_relu: bool = False
    exact = slice(None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return self.producer.axes(*dims[: len(dims) - self.has_bias])

    def multiply_adds(self, node: Node) -> int:
        return self.producer.multiply_adds(node)

    def takes_relu(self, node: Node) -> bool:
        return not self.has_relu and self.producer.takes_relu(self.producer(*node.inputs[: -self.has_bias or None]))

    def lower(self, at: Site) -> Any:
        count = len(at.operands) - self.has_bias
        at.epilogue = Epilogue(at.weight(count) if self.has_bias else None, self.has_relu)
        at.operands, at.shapes = at.operands[:count], at.shapes[:count]
        return self.producer.lower(at)
