"""The rule that lets attention read its heads where the projections wrote them, without slices or transposes."""

import itertools
from typing import NamedTuple

import numpy as np

from jitnet.ir.gradients import differentiable_inputs
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import by_rows
from jitnet.ir.rewriting import Rewriter
from jitnet.ir.sizes import is_known, known_size
from jitnet.kernels import attention
from jitnet.primitives.arrangement import Reshape, Slice, Transpose
from jitnet.primitives.attention import BIAS, KEYS, Attention, AttentionInPlace, Layout
from jitnet.primitives.sources import Read


class _View(NamedTuple):
    source: Node
    cells: np.ndarray  # the place of each of the operand's values in a sample of the source
    layout: Layout


def _layout(source: Node, cells: np.ndarray) -> Layout | None:
    """None unless the rows are contiguous and evenly spaced."""
    heads, rows, width = cells.shape
    starts, pitch = cells[:, :1, :1], int(cells[0, 1, 0] - cells[0, 0, 0]) if rows > 1 else width
    if pitch < width or (cells != starts + pitch * np.arange(rows)[:, None] + np.arange(width)).any():
        return None
    return Layout(tuple(starts.reshape(-1).tolist()), pitch, known_size(source.dims), (heads, rows, width))


def _moves_within_samples(node: Node) -> bool:
    is_move = isinstance(node.op, Reshape | Slice | Transpose) and by_rows(node) == {0}
    return is_move and all(map(is_known, node.inputs[0].dims[1:]))


def _views(operand: Node, slices: bool) -> list[_View]:
    """The operand as a view of each value that it was rearranged from and that kernels can read, the earliest first."""
    cells, node = np.arange(known_size(operand.dims)).reshape(operand.dims[1:]), operand
    found = [(node, cells)]
    while _moves_within_samples(node) and (slices or not isinstance(node.op, Slice)):
        op, (node,) = node.op, node.inputs
        places = np.arange(known_size(node.dims)).reshape(1, *node.dims[1:])
        if isinstance(op, Transpose):
            places = places.transpose(op.order)
        elif isinstance(op, Slice):
            places = places[(*[slice(None)] * op.axis, slice(op.start, op.stop, op.step))]
        cells = places.reshape(-1)[cells]
        found.insert(0, (node, cells))
    return [_View(*each, layout) for each in found if (layout := _layout(*each))]


def _fill_one_value(views: tuple[_View, ...]) -> bool:
    """Whether their gradients together are the whole of that value's."""
    source = views[0].source
    if any(view.source is not source for view in views):
        return False
    cells = np.concatenate([view.cells.reshape(-1) for view in views])
    return bool((np.bincount(cells, minlength=known_size(source.dims)) == 1).all())


def heads_in_place(node: Node, graph: Rewriter) -> Node | None:
    if type(node.op) is not Attention or len(node.dims) != 4 or graph.has_used_outputs(node):
        return None
    op, operands, bias = node.op, node.inputs[:BIAS], node.inputs[BIAS]
    # A bias that follows from a parameter, or from an input, which has no primitive, may need a gradient.
    may_need_gradient = any(isinstance(x.op, Read) or not x.op for x in in_order([bias], (), differentiable_inputs))
    if may_need_gradient or not all(is_known(size) for x in operands for size in x.dims[1:]):
        return None
    # Each panel of queries goes through all the keys. Beyond one block of them, contiguous copies are faster.
    if operands[KEYS].dims[-2] > attention.KEYS:
        return None
    joint = next(filter(_fill_one_value, itertools.product(*(_views(x, slices=True) for x in operands))), None)
    views = joint or [_views(x, slices=False)[0] for x in operands]
    layouts = tuple(view.layout for view in views)
    if all(layout == Layout.plain(layout.dims) for layout in layouts):
        return None
    fused = AttentionInPlace(op.scale, op.is_causal, op.rate, of_operands=layouts, is_joint=bool(joint))
    # The heads are usually joined next, with the same transpose, and the two then cancel.
    return Transpose((0, 2, 1, 3))(fused(*(view.source for view in views), *node.inputs[BIAS:]))
