"""Each layer in ONNX's operations. Those that want channels first are wrapped in transposes, which runtimes cancel."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, ConversionError
from jitnet.core.registry import is_built_in
from jitnet.interop.onnx.elementwise import decomposition
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.primitives import padded, write_primitive
from jitnet.layers import convolution, linear, lru, norms, pooling, preparing, recurrent, unpooling
from jitnet.layers.activations import Elementwise
from jitnet.layers.base import Layer, closed_shapes
from jitnet.layers.dropout import Dropout
from jitnet.layers.embedding import Embedding
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.ops.calls import expanding, label
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.primitives.base import Primitive
from jitnet.ops.simplifying import Simplifier
from jitnet.products.geometry import Window

# For each cell: ONNX's name, and which of PyTorch's gates comes at each of its places
_CELLS: dict[type, tuple[str, list[int]]] = {
    recurrent.RNN: ("RNN", [0]),
    recurrent.GRU: ("GRU", [1, 0, 2]),
    recurrent.LSTM: ("LSTM", [0, 3, 1, 2]),
}


def add_network(g: OnnxGraph, net: Network, inputs: Sequence[str]) -> list[str]:
    """In prediction mode. Returns the outputs."""
    timeline = internals_of(net).timeline
    writer = Writer(g, net, dict(zip(timeline.inputs, inputs, strict=True)))
    return list(map(writer.value_of, timeline.outputs))


class Writer:
    """Writes nodes as they are asked for, from the `values` of the inputs.

    A recurrent layer's node may have a second input, the lengths of its sequences, whose padding must then be zeros.
    """

    def __init__(self, g: OnnxGraph, net: Network, values: Mapping[Node, str]) -> None:
        self._values = {node: g.network_input(value) for node, value in values.items()}
        self._simplified = Simplifier(training=False)
        self._g, self._winners = g, dict[Layer | None, str]()
        self._undone = {
            node.layer._partner
            for node in internals_of(net).timeline.nodes
            if isinstance(node.layer, unpooling.MaxUnpool)
        }

    def value_of(self, root: Node) -> str:
        for node in in_order([root := self._simplified(root)], self._values):
            inputs = [self._values[source] for source in node.inputs]
            if isinstance(node.layer, Primitive):
                self._values[node] = self._primitive(node, inputs)
            else:
                self._values[node] = self._layer(node.layer, node, inputs)
        return self._values[root]

    def _primitive(self, node: Node, inputs: list[str]) -> str:
        try:
            with expanding():
                simpler = decomposition(node)
        except ArgumentTypeError as error:
            raise ConversionError(f"There is no way to write {node._described()} in ONNX. {error}") from None
        return write_primitive(self._g, node, inputs) if simpler is None else self.value_of(simpler)

    def _layer(self, layer: Any, node: Node, inputs: list[str]) -> str:
        g, x, shape = self._g, inputs[0], closed_shapes([node.inputs[0].shape])[0]
        weights = {key: each.outside_view(each.value) for key, each in layer._parameters.items()}
        is_known = is_built_in(type(layer)) or isinstance(layer, Elementwise)
        if (
            is_known
            and not isinstance(layer, norms.LayerNorm)
            and (equivalent := layer._in_ops(node.inputs)) is not None
        ):
            return self.value_of(label(equivalent, node.inputs, node._described()))
        match layer if is_known else None:
            case Dropout() | preparing.Augment():
                return x
            case Embedding():  # Gather would count a negative index from the end
                rows, message = g.as_integers(x), f"The indices of {node._described()} must not be negative."
                return g("Gather", weights["weight"], g.checked(rows, g("GreaterOrEqual", rows, 0), message, zero=0))
            case norms.LayerNorm():
                return g("LayerNormalization", x, *weights.values(), epsilon=layer.eps)
            case lru.Modes():
                return self._modes(layer, weights, *inputs)
            case recurrent.Recurrent():
                return self._cell(layer, weights, *inputs)
            case linear.Linear() | pooling.Pool() | unpooling.Unpool() | norms.BatchNorm():
                y = self._spatial(layer, self._channels_first(x, shape), shape, node.shape, weights)
                y = g("Transpose", y, perm=[0, *range(2, len(shape) + 1), 1])
                return self._with_bias(y, weights) if isinstance(layer, convolution.ConvTranspose) else y
        raise ConversionError(
            f"Layer {layer.name!r}, {layer!r}, is not built in, so there is no way to write it in ONNX."
        )

    def _with_bias(self, y: str, weights: dict[str, np.ndarray]) -> str:
        return self._g("Add", y, weights["bias"]) if "bias" in weights else y

    def _channels_first(self, x: str, shape: Shape) -> str:
        return self._g("Transpose", x, perm=[0, len(shape), *range(1, len(shape))])

    def _spatial(self, layer: Any, x: str, shape: Shape, output_shape: Shape, weights: dict[str, np.ndarray]) -> str:
        g = self._g
        match layer:
            case norms.BatchNorm():
                return g("BatchNormalization", x, *weights.values(), epsilon=layer.eps)
            case convolution.Conv():
                window = layer._window_for(shape[:-1])
                return g(
                    "Conv", x, *weights.values(), group=layer.groups, dilations=window.dilation, **_geometry(window)
                )
            case convolution.ConvTranspose():
                return self._spread(
                    x, weights["weight"], layer.groups, layer._window_for(output_shape[:-1]), shape, output_shape
                )
            case pooling.MaxPool() if layer not in self._undone:  # without the winners, runtimes are much faster
                return g("MaxPool", x, **_geometry(layer._window))
            case pooling.MaxPool():
                y, self._winners[layer] = g.several(2, "MaxPool", x, **_geometry(layer._window))
                return y
            case pooling.AvgPool():
                return g("AveragePool", x, count_include_pad=1, **_geometry(layer._window))
            case unpooling.AvgUnpool():
                window = layer._undone._window
                shares = np.full((shape[-1], 1, *window.kernel), 1 / math.prod(window.kernel))
                return self._spread(x, shares, shape[-1], window, shape, output_shape)
        # ONNX's own MaxUnpool would not add where windows overlap. The winners are counted through the whole batch.
        cells = g.zeros(g("Mul", g("Shape", x, end=1), math.prod(output_shape)))
        winners, values = (g("Reshape", each, [-1]) for each in (self._winners[layer._partner], x))
        return g(
            "Reshape",
            g("ScatterElements", cells, winners, values, reduction="add"),
            [-1, shape[-1], *output_shape[:-1]],
        )

    def _spread(
        self, x: str, weight: np.ndarray, groups: int, window: Window, shape: Shape, output_shape: Shape
    ) -> str:
        """A transposed convolution without padding, which is then cut, or filled with zeros, to the output's size."""
        g, axes = self._g, list(range(2, len(shape) + 1))
        whole = g("ConvTranspose", x, weight, group=groups, strides=window.stride, dilations=window.dilation)
        ends = np.add(window.before, output_shape[:-1])
        lacking = np.maximum(0, ends - (np.subtract(shape[:-1], 1) * window.stride + window.span))
        for axis, count in zip(axes, lacking, strict=True):
            whole = padded(g, whole, axis, 0, count)
        return g("Slice", whole, window.before, ends, axes)

    def _cell(self, layer: Any, weights: dict[str, np.ndarray], x: str, lengths: str | None = None) -> str:
        g, (kind, order) = self._g, _CELLS[type(layer)]
        w, r, *biases = (
            each.reshape(len(order), layer.units, -1)[order].reshape(1, *each.shape) for each in weights.values()
        )
        options: dict[str, Any] = {"hidden_size": layer.units, "direction": "reverse" if layer._reverse else "forward"}
        if kind != "LSTM":
            options |= {"linear_before_reset": 1} if kind == "GRU" else {"activations": [layer.nonlinearity.title()]}
        given = g("Transpose", x, perm=[1, 0, 2]), w, r, np.hstack(biases), g.cast(lengths, "INT32") if lengths else ""
        steps, last = g.several(2, kind, *given, **options)
        return (
            g("Transpose", g("Squeeze", steps, [1]), perm=[1, 0, 2])
            if layer.return_sequences
            else g("Squeeze", last, [0])
        )

    def _modes(self, layer: Any, weights: dict[str, np.ndarray], x: str, lengths: str | None = None) -> str:
        g, n = self._g, layer.units
        weight, *rates = (each.astype(np.float64) for each in weights.values())
        decay, phase, gain = np.exp(rates)
        turn, body = np.exp(-decay + 1j * phase), OnnxGraph(g)
        state, driven = (body.input(body.new_name(), [2 * n]) for _ in range(2))
        swapped = body("Gather", state, np.roll(np.arange(2 * n), n), axis=1)
        turned = body(
            "Add", body("Mul", state, np.tile(turn.real, 2)), body("Mul", swapped, np.r_[-turn.imag, turn.imag])
        )
        for new in [body("Add", turned, driven)] * 2:
            body.output(body.new_name(), new, [2 * n])
        first = g.zeros(g("Concat", g("Shape", x, end=1), [2 * n], axis=0))
        ways = {
            f"scan_{side}_{what}": [value]
            for side in ("input", "output")
            for what, value in (("axes", 1), ("directions", int(layer._reverse)))
        }
        given = g("MatMul", x, weight.T * np.tile(gain, 2))
        last, steps = g.several(2, "Scan", first, given, body=body.graph(), num_scan_inputs=1, **ways)
        if layer.return_sequences:
            return steps
        if lengths is None or layer._reverse:  # in reverse the padding comes first, and leaves the state at zero
            return last
        return g("GatherND", steps, g("Unsqueeze", g("Sub", g.as_integers(lengths), 1), [1]), batch_dims=1)


def _geometry(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": [*window.before, *window.after]}
