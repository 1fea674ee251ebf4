"""Lets the uses of one `Augment` layer share their random draws, as those on an image and on its mask must."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from jitnet.core.errors import ShapeError
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.rewriting import rebuilt
from jitnet.primitives.preparing import Augment


def with_shared_draws(outputs: Sequence[Node]) -> list[Node]:
    """Uses on different values share. A use on the same value again, or on its own result, gives another view.

    The graph must have been simplified, so that equal values are one node.
    """
    uses = [node for node in in_order(outputs) if isinstance(node.op, Augment) and not node.op.is_adjoint]
    if len(uses) < 2:
        return list(outputs)
    first_uses: dict[Hashable, Node] = {}
    shared: dict[Hashable, Hashable] = {}
    repeats: Counter[Hashable] = Counter()
    for node in uses:
        layer, (_, shift, cutout) = node.op.layer, node.op.options
        depth = sum(each in uses and each.op.layer is layer for each in in_order(node.inputs))
        first = first_uses.setdefault((layer, depth, repeats[layer, node.inputs]), node)
        repeats[layer, node.inputs] += 1
        shared[node.op.draws] = first.op.draws
        if first.shape[:2] != node.shape[:2] and (shift or cutout):
            raise ShapeError(
                f"Layer {layer.name!r}, {layer!r}, is used on images of {first.shape[:2]} and of {node.shape[:2]} "
                "pixels. It cannot move them alike. Give it an image and its mask at one size, and unrelated images a "
                "layer each."
            )

    def with_key(node: Node, inputs: Sequence[Node]) -> Node:
        if isinstance(node.op, Augment):
            return replace(node.op, draws=shared.get(node.op.draws, node.op.draws))(*inputs)
        return node.with_inputs(inputs)

    return rebuilt(outputs, with_key)
