"""Primitives that do the element-wise work after a product as they write its result."""

from dataclasses import dataclass
from typing import Any

from jitnet.engine.device import Device
from jitnet.formulas.activations import ActivationFormula
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, Primitive, broadcast, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import finishing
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
        at.epilogue = at.epilogue._replace(bias=at.weight(count) if self.has_bias else None, has_relu=self.has_relu)
        at.operands, at.shapes = at.operands[:count], at.shapes[:count]
        return self.producer.lower(at)


@dataclass(frozen=True)
class WithFinishing(Primitive):
    """A dense product, followed by an activation, a residual sum or both.

    Its operands are the producer's, and then the residual. It keeps nothing for a backward pass.
    """

    producer: Primitive
    activation: ActivationFormula | None = None
    has_residual: bool = False

    def axes(self, *dims: Dims) -> list[Axis]:
        count = len(dims) - self.has_residual
        return broadcast(self.producer.axes(*dims[:count]), kept(dims[count], count) if self.has_residual else [])

    def multiply_adds(self, node: Node) -> int:
        return self.producer.multiply_adds(node)

    def can_lower(self, device: Device) -> bool:
        return device.can_run(finishing.finish)

    def lower(self, at: Site) -> Any:
        count, operands = len(at.operands) - self.has_residual, at.operands
        at.epilogue = Epilogue(activation=self.activation, residual=operands[count] if self.has_residual else None)
        at.operands, at.shapes = operands[:count], at.shapes[:count]
        return self.producer.lower(at)
