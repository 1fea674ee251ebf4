"""A region's weights: the operands that all its samples share, which its layers read from PyTorch's memory."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from jitnet.engine.parameters import Parameter
from jitnet.interop.pytorch.backend.batching import Layout
from jitnet.interop.pytorch.values import Value, whole
from jitnet.interop.pytorch.weights import as_array
from jitnet.layers.base import Layer, create_layer
from jitnet.layers.custom_parameter import Weight
from jitnet.ops.calls import as_node


class BorrowedWeights:
    """Takes the place of `Weights` in a translation. Each shared operand is there as a parameter without values."""

    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}
        self.owners: dict[Tensor, Layer] = {}  # no layer has a tensor to itself: autograd adds up their gradients
        self.frozen: set[str] = set()
        self._stand_ins: dict[fx.Node, Tensor] = {}
        self._nodes: dict[Tensor, fx.Node] = {}
        self._layers: dict[Hashable, Layer] = {}
        self._tensors: dict[Layer, Mapping[str, Tensor]] = {}
        self._values: dict[Tensor, Value] = {}

    def stand_in(self, node: fx.Node, like: Tensor) -> Tensor:
        if node not in self._stand_ins:
            x = self._stand_ins[node] = nn.Parameter(torch.empty_strided(like.shape, like.stride(), device="meta"))
            self._nodes[x] = node
        return self._stand_ins[node]

    def path_of(self, tensors: Mapping[str, Any]) -> str | None:
        are_shared = all(isinstance(x, Tensor) and x in self._nodes for x in tensors.values())
        return "shared" if are_shared else None

    def layer(self, kind: str, tensors: Mapping[str, Any], name: str | None = None, /, **options: Any) -> Layer | None:
        tensors = {key: x for key, x in tensors.items() if x is not None}
        # A plain product reads its weight in whichever order that lies, where a dense layer would want a copy.
        if kind == "dense" or not self.path_of(tensors):
            return None
        key = kind, tuple(map(id, tensors.values())), repr(options)
        if kind == "batch_norm" or key not in self._layers:
            layer = create_layer(kind, **options, name=f"{kind}:{len(self._tensors)}")
            self._layers[key], self._tensors[layer] = layer, tensors
        return self._layers[key]

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self._nodes:  # a constant of a decomposition
            return whole(as_node(as_array(tensor)))
        if tensor not in self._values:
            order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
            layer = Weight([tensor.shape[axis] for axis in order], name=f"weight:{len(self._tensors)}")
            self._tensors[layer] = {"": tensor}
            self._values[tensor] = whole(layer(), [order.index(axis) for axis in range(tensor.ndim)])
        return self._values[tensor]

    def sources_of(self, layer: Layer) -> dict[Parameter, tuple[fx.Node, Layout]]:
        """For each of a layer's parameters, the operand that holds its value, and how to lay that out."""
        sources = {}
        for key, parameter in layer._parameters.items():
            tensor = self._tensors[layer][key]
            if isinstance(layer, Weight):
                layout = Layout.by_strides(tensor.shape, tensor.stride())
            else:
                layout = Layout(parameter.shape, parameter.axes or tuple(range(len(parameter.shape))))
            sources[parameter] = self._nodes[tensor], layout
        return sources
