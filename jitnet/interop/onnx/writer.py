"""A network's graph of primitives in ONNX's operations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jitnet.compiler import fusion, simplify
from jitnet.core.errors import ArgumentTypeError, ConversionError
from jitnet.interop.onnx.elementwise import decomposition
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.loops import write_loop
from jitnet.interop.onnx.primitives import write_primitive
from jitnet.interop.onnx.recurrence import write_recurrence
from jitnet.interop.onnx.windows import CHANNELS_FIRST, write_channels_first, write_with_winners
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.primitive import Output
from jitnet.ir.rewriting import Rewriter
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.primitives.convolution import Conv
from jitnet.primitives.custom import CallPython
from jitnet.primitives.lookup import Lookup
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.norms import BatchNorm, LayerNorm
from jitnet.primitives.recurrence import Recurrence


def add_network(g: OnnxGraph, net: Network, inputs: Sequence[str]) -> list[str]:
    """In prediction mode. Returns the outputs."""
    timeline = internals_of(net).timeline
    return add_graph(g, timeline.outputs, dict(zip(timeline.inputs, inputs, strict=True)))


def add_graph(g: OnnxGraph, outputs: Sequence[Node], inputs: Mapping[Node, str]) -> list[str]:
    for rules in ([*simplify.rules_for(training=False, device=None), _decompose], [_bias_into_convolution]):
        outputs = list(map(Rewriter(rules, outputs), outputs))
    nodes = in_order(outputs, inputs, _operands)
    values = {node: name if node.dtype is DType.INT64 else g.floats_of(name) for node, name in inputs.items()}
    further: dict[Node, list[Node]] = defaultdict(list)
    for node in (node for node in nodes if isinstance(node.op, Output)):
        further[node.inputs[0]].append(node)
    for node in nodes:
        operands = [values[source] for source in _operands(node)]
        if isinstance(node.op, Loop):
            results = write_loop(g, node, operands, [each.op.name for each in further[node]], add_graph)
            values |= {node: operands[-1], **dict(zip(further[node], results, strict=True))}
        elif node in further:
            values[node], values[further[node][0]] = write_with_winners(g, node, *operands)
        elif node not in values:
            values[node] = _write(g, node, operands)
    return [values[node] for node in outputs]


def _decompose(node: Node, graph: Rewriter) -> Node | None:
    if isinstance(node.op, BatchNorm | LayerNorm | Lookup | Recurrence):  # which ONNX has too
        return None
    try:
        return decomposition(node)
    except ArgumentTypeError as error:
        raise ConversionError(f"There is no way to write {node.described()} in ONNX. {error}") from None


def _bias_into_convolution(node: Node, graph: Rewriter) -> Node | None:
    fused = fusion.bias_into_producer(node, graph)
    return (
        fused if fused is not None and isinstance(fused.op.producer, Conv) and len(fused.inputs[2].dims) == 1 else None
    )


def _operands(node: Node) -> Sequence[Node]:
    """A recurrence's weights are rearranged before they are written."""
    return node.inputs[:1] + node.inputs[5:] if isinstance(node.op, Recurrence) else node.inputs


def _write(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> str:
    match node.op:
        case CallPython(layer):
            raise ConversionError(
                f"Layer {layer.name!r}, {layer!r}, is not built in, so there is no way to write it in ONNX."
            )
        case Recurrence():
            return write_recurrence(g, node, *inputs)
        case Lookup():  # Gather would count a negative index from the end
            rows, message = g.as_integers(inputs[0]), f"The indices of {node.described()} must not be negative."
            return g("Gather", inputs[1], g.checked(rows, g("GreaterOrEqual", rows, 0), message, zero=0))
        case LayerNorm(eps):
            return g("LayerNormalization", *inputs, epsilon=eps)
    return (write_channels_first if isinstance(node.op, CHANNELS_FIRST) else write_primitive)(g, node, inputs)
