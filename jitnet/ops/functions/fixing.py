"""A network that is called within another's graph or loss, where its weights stay as they are."""

from collections.abc import Sequence
from dataclasses import replace

from jitnet.core.errors import ArgumentError
from jitnet.ir.nodes import Node
from jitnet.ir.rewriting import rebuilt
from jitnet.ops.calls import Operand, operation
from jitnet.primitives.custom import CallPython
from jitnet.primitives.norms import BatchNorm
from jitnet.primitives.sources import Read


@operation(until_built=lambda result, *inputs: result)
def hold_fixed(result: Operand, *inputs: Operand) -> Node:
    """The result of a network on these inputs. Gradients pass through it, but not to its weights."""
    return rebuilt([result], _fixed, {x: x for x in inputs})[0]


def _fixed(node: Node, inputs: Sequence[Node]) -> Node:
    if isinstance(node.op, Read):
        return Read(node.op.parameter, is_fixed=True)()
    if isinstance(node.op, BatchNorm):
        return replace(node.op, momentum=0.0)(*inputs)
    if isinstance(node.op, CallPython) and not all(each.learned or each.frozen for each in node.op.parameters.values()):
        raise ArgumentError(f"{node.described()} would go on changing its statistics. Freeze it.")
    return node.with_inputs(inputs)
