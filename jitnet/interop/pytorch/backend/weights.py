"""A region's weights: the operands that all its samples share, which its layers read from PyTorch's memory."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor as PlanTensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.interop.pytorch.backend.batching import Layout
from jitnet.interop.pytorch.values import Value, whole
from jitnet.interop.pytorch.weights import as_array
from jitnet.layers import initializers
from jitnet.layers.base import Backward, Layer, create_layer
from jitnet.layers.custom_parameter import Weight
from jitnet.layers.linear import Linear
from jitnet.ops.calls import as_node
from jitnet.products.transposed import Transposed


class RowMajorDense(Linear):
    """A dense layer whose weight lies as in `torch.nn.Linear`, with a row for each unit."""

    axes_mixed, _can_rectify = 1, True

    def __init__(self, units: int, *, bias: bool, name: str) -> None:
        super().__init__(bias, None, "glorot", name)
        self.units = units

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.units)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        shape_of = {"weight": (self.units, shapes[0][-1]), "bias": (self.units,)}
        return {
            key: Parameter(shape, initializers.zeros) for key, shape in shape_of.items() if self.bias or key != "bias"
        }

    def _operations(self, *shapes: Shape) -> int:
        return math.prod(shapes[0]) * self.units

    def _trace(self, plan: Plan, x: PlanTensor, *, rectify: bool = False) -> tuple[PlanTensor, Backward]:
        return self._trace_product(plan, lambda weight: Transposed(plan, weight, x.shape), x, rectify, None)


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
        if not self.path_of(tensors):
            return None
        if kind == "dense" and "bias" in tensors and tensors["bias"].shape != tensors["weight"].shape[:1]:
            return None
        key = kind, tuple(map(id, tensors.values())), repr(options)
        if kind == "batch_norm" or key not in self._layers:
            name = f"{kind}:{len(self._tensors)}"
            is_row_major = kind == "dense" and not tensors["weight"].t().is_contiguous()
            layer = RowMajorDense(**options, name=name) if is_row_major else create_layer(kind, **options, name=name)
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
