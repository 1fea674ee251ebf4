"""The checks and the bookkeeping that turn joined-up layers into a network's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import before_reshaping
from jitnet.ir.rewriting import rebuilt
from jitnet.layers.base import Layer
from jitnet.layers.custom_parameter import Weight
from jitnet.layers.module import take_paths
from jitnet.ops.calls import OpCall
from jitnet.ops.functions.convolution import stored_axes
from jitnet.primitives.lookup import Lookup


def as_dtype(given: Any) -> np.dtype:
    for dtype in map(np.dtype, (np.float32, np.float64)):
        if given is not None and dtype == given:
            return dtype
    raise ArgumentError(f'dtype must be "float32" or "float64", got {given!r}.')


def first_positions(layers: Sequence[Layer]) -> dict[Layer, int]:
    positions: dict[Layer, int] = {}
    for position, layer in enumerate(layers):
        positions.setdefault(layer, position)
    return positions


def name_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """The distinct layers by name: their own, or else their path in a module, or else their first position."""
    named: dict[str, Layer] = {}
    paths = take_paths(layers)
    for layer, position in first_positions(layers).items():
        layer._last_path = paths.get(layer, layer._last_path)
        if layer._has_own_name:
            name = str(layer.name)
        else:  # paths from two earlier networks may clash
            name = layer._last_path if layer._last_path and layer._last_path not in named else str(position)
        if name in named:
            raise ArgumentError(f"Two layers are named {name!r}.")
        named[name] = layer
        if not layer._in_network:
            layer._name = name
    return named


def make_parameters(nodes: Sequence[Node]) -> list[Parameter]:
    """Give each layer the parameters that its input calls for, and return those that have no value yet."""
    made: dict[Layer, dict[str, Parameter]] = {}
    for node in nodes:
        if isinstance(node.layer, Layer):
            wanted = node.layer._make_parameters(*(source.shape for source in node.inputs))
            held = made.setdefault(node.layer, node.layer._parameters or wanted)
            shapes = [{key: parameter.shape for key, parameter in each.items()} for each in (held, wanted)]
            if shapes[0] != shapes[1]:
                raise ShapeError(f"{node.layer!r} has parameters {shapes[0]}, but this input needs {shapes[1]}.")
    for layer, parameters in made.items():
        layer._parameters, layer._path = parameters, None  # so that the network can be pickled without the module
    return [each for parameters in made.values() for each in parameters.values() if not each.has_value]


def choose_layouts(nodes: Sequence[Node]) -> None:
    """Store each new parameter that `ops.conv` takes as its kernels want it, which spares a transpose at every step."""
    for node in nodes:
        if isinstance(node.op, OpCall) and node.op.function in ("conv", "conv_transpose"):
            weight = node.inputs[1].op
            if isinstance(weight, Weight) and not (held := weight._parameters[""]).has_value:
                held.axes = stored_axes(len(held.shape))


def expanded(outputs: Sequence[Node], new: dict[Node, Node] | None = None) -> list[Node]:
    """The outputs of a user's graph, in primitives. `new` may have other nodes for its inputs, and is filled in."""
    return rebuilt(outputs, lambda node, inputs: node.op._expanded(node, inputs), new)


def without_final(node: Node) -> Node:
    """The same output without the layer that `before_reshaping` finds."""
    if before_reshaping(node) is node:
        return node.inputs[0]
    return node.with_inputs([without_final(node.inputs[0])])


def index_limits(inputs: Sequence[Node], outputs: Sequence[Node]) -> list[int | None]:
    """For each input, the size of the smallest vocabulary that it is looked up in."""
    limits: dict[Node, int] = {}
    for node in in_order(outputs):
        if isinstance(node.op, Lookup):
            source, limit = before_reshaping(node.inputs[0]), int(node.inputs[1].dims[0])
            limits[source] = min(limit, limits.get(source, limit))
    return [limits.get(node) for node in inputs]
