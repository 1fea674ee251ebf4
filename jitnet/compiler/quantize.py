"""The pass behind `precision="int8"`, which follows fusion. It changes only the products that gain by it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jitnet.engine.parameters import Computed
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import Primitive, read_inputs
from jitnet.ir.rewriting import Rewriter
from jitnet.kernels.tiles.int8 import MOST_DEPTH, Int8Tile
from jitnet.primitives.convolution import Conv, ConvThenMaxPool
from jitnet.primitives.epilogues import WithEpilogue, WithFinishing
from jitnet.primitives.pooling import WINNERS
from jitnet.primitives.products import MatMul
from jitnet.primitives.site import Site
from jitnet.products import winograd
from jitnet.products.direct import Direct
from jitnet.products.geometry import Geometry, Window
from jitnet.products.int8 import Int8Product, int8_tile
from jitnet.products.pooling import Windows
from jitnet.products.tiled import Rows

# With less, rounding the activations and scaling the sums take as long as the product saves.
_LEAST_DEPTH, _FEWEST_COLUMNS = 64, 32


def _tile() -> type[Int8Tile]:
    tile = int8_tile()
    assert tile, "without one, the rule does not apply"
    return tile


@dataclass(frozen=True)
class Int8MatMul(MatMul):
    def lower(self, at: Site) -> Any:
        weight, shape = at.weight(1), at.shapes[0][1:]
        if not self.swaps_right:
            return Int8Product(_tile(), Rows(at.plan, weight, shape)).forward(at.operands[0], at.epilogue)
        layout = Rows(at.plan, Computed(weight.value.reshape(at.shapes[1][::-1])), shape)  # which only gives the sizes
        return Int8Product(_tile(), layout, weight).forward(at.operands[0], at.epilogue)


@dataclass(frozen=True)
class Int8Conv(Conv):
    def lower(self, at: Site, pooling: Window | None = None) -> Any:
        plan, geometry = at.plan, Geometry(at.shapes[0][1:], self.window, self.groups, self.positions)
        if winograd.best_side(plan, at.shape[-1], geometry, _tile().speed_up):
            return super().lower(at, pooling)
        y = Int8Product(_tile(), Direct(plan, at.weight(1), geometry)).forward(at.operands[0], at.epilogue)
        if pooling:
            y, at.outputs[WINNERS] = Windows(plan, pooling, y.shape).maxima(y)
        return y


def products_in_int8(node: Node, graph: Rewriter) -> Node | None:
    op = _quantized(node.op, node) if int8_tile() else None
    return None if op is None else op(*node.inputs)


def _quantized(op: Primitive, node: Node) -> Primitive | None:
    match op:
        case Int8MatMul() | Int8Conv():
            return None
        case WithEpilogue(producer) | WithFinishing(producer):
            return (inner := _quantized(producer, node)) and replace(op, producer=inner)
        case ConvThenMaxPool(conv):
            return (inner := _quantized(conv, node)) and replace(op, conv=inner)  # type: ignore[arg-type]
        case MatMul() if op.takes_bias(op(*node.inputs[:2])):
            return Int8MatMul(**vars(op)) if _gains(node, node.inputs[0].dims[-1], node.dims[-1]) else None
        case Conv():
            depth = math.prod(node.inputs[1].dims[:-1])
            return Int8Conv(**vars(op)) if _gains(node, depth, node.dims[-1] // op.groups) else None
    return None


def _gains(node: Node, depth: int, columns: int) -> bool:
    """A weight that depends on the input would have to be rounded at every call."""
    is_fixed = all(each.op and not each.op.differs_in_training for each in in_order(node.inputs[1:2], (), read_inputs))
    return is_fixed and _LEAST_DEPTH <= depth <= MOST_DEPTH and columns >= _FEWEST_COLUMNS
