"""Rules that settle what depends on the plan's mode, and that remove needless work. They run before differentiation."""

from dataclasses import replace

from jitnet.engine.device import Device
from jitnet.formulas import activations, arithmetic
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Alias, Cast
from jitnet.ir.rewriting import Rewriter, Rule
from jitnet.ir.sizes import BATCH, known_size
from jitnet.primitives.arrangement import Broadcast, Reshape, Transpose
from jitnet.primitives.maps import Activate, IfTraining, Map
from jitnet.primitives.norms import BatchNorm
from jitnet.primitives.pooling import MaxPool
from jitnet.primitives.preparing import Augment, Dropout
from jitnet.primitives.products import MatMul, Outer
from jitnet.primitives.recurrence import CellRecurrence
from jitnet.primitives.sources import Constant, number_in

RULES: list[Rule] = []
_MOST_WEIGHTS_FOR_A_BLOCK = 1 << 18  # four times what the first-level cache of a large card holds


def simplification(rule: Rule) -> Rule:
    RULES.append(rule)
    return rule


def rules_for(training: bool, device: Device | None) -> list[Rule]:
    """All the rules, for a plan in this mode. Without a device, every primitive stays whole."""

    def choose_mode(node: Node, graph: Rewriter) -> Node | None:
        match node.op:
            case IfTraining(parameter):
                return node.inputs[0 if training and not (parameter and parameter.frozen) else 1]
            case Dropout() | Augment() if not training:  # which `ops.grad` has applied to the unused side's zeros
                return node.inputs[0]
            case BatchNorm(is_live=None):
                return replace(node.op, is_live=training and not node.op.running_mean.frozen)(*node.inputs)
        return None

    def decompose_without_kernel(node: Node, graph: Rewriter) -> Node | None:
        return None if device is None or node.op.can_lower(device) else node.op.decompose(node.inputs)

    return [choose_mode, decompose_without_kernel, *RULES]


def wide_cell_as_loop(node: Node, graph: Rewriter) -> Node | None:
    """For a GPU, whose own kernel has each sample's block read all the weights at every step.

    The general loop needs launches for each step, but its products are tiled over the card. The rule is not for
    plans that carry a state from one replay to the next, since that loop would start from zero each time.
    """
    is_wide = isinstance(node.op, CellRecurrence) and known_size(node.inputs[2].dims) > _MOST_WEIGHTS_FOR_A_BLOCK
    return node.op.decompose(node.inputs) if is_wide else None


@simplification
def drop_identity(node: Node, graph: Rewriter) -> Node | None:
    match node:
        case Node(Alias(), [x]):
            return x
        case Node(Reshape(), [x]) if x.dims == node.dims:
            return x
        case Node(Map(arithmetic.multiply | arithmetic.chain), [a, b]):
            others = [x for factor, x in ((a, b), (b, a)) if number_in(factor) == 1 and x.dtype is node.dtype]
            return others[0] if others else None
    return None


@simplification
def convert_constant(node: Node, graph: Rewriter) -> Node | None:
    match node:
        case Node(Cast(DType.FLOAT), [Node(Constant() as constant)]):
            return Constant(constant.value.astype(float))()
    return None


@simplification
def broadcast_within_map(node: Node, graph: Rewriter) -> Node | None:
    """An element-wise kernel broadcasts by itself."""
    for position, source in enumerate(node.inputs if isinstance(node.op, Map) else ()):
        if isinstance(source.op, Broadcast):
            result = node.op(*node.inputs[:position], source.inputs[0], *node.inputs[position + 1 :])
            if result.dims == node.dims:
                return result
    return None


@simplification
def join_transposes(node: Node, graph: Rewriter) -> Node | None:
    match node:
        case Node(Transpose(outer), [Node(Transpose(inner), [x])]):
            order = tuple(inner[axis] for axis in outer)
            return x if list(order) == sorted(order) else Transpose(order)(x)
    return None


@simplification
def transpose_within_product(node: Node, graph: Rewriter) -> Node | None:
    if not isinstance(node.op, MatMul):
        return None
    inputs, swaps = list(node.inputs), [node.op.swaps_left, node.op.swaps_right]
    for side, source in enumerate(inputs):
        rank = len(source.dims)
        if source.op == Transpose((*range(rank - 2), rank - 1, rank - 2)):
            inputs[side], swaps[side] = source.inputs[0], not swaps[side]
    if swaps == [True, False] and all(len(each.dims) == 2 and each.dims[0] == BATCH for each in inputs):
        return Outer()(*inputs)
    return None if tuple(inputs) == node.inputs else MatMul(*swaps)(*inputs)


@simplification
def pool_before_relu(node: Node, graph: Rewriter) -> Node | None:
    """They commute, and ReLU then has a fraction of the values. Only the winner among zeros differs."""
    match node:
        case Node(MaxPool(), [Node(Activate(activations.relu), [x]) as relu]):
            if graph.is_used_once(relu) and not graph.has_used_outputs(node):
                return relu.op(node.op(x))
    return None
