"""Where a module's tensors go in the network: into a layer, or as parameters by themselves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitnet import ops
from jitnet.interop.pytorch.values import Value, whole
from jitnet.layers.base import Layer, create_layer
from jitnet.layers.custom_parameter import Weight
from jitnet.ops.calls import as_node

_LARGEST_CONSTANT = 64  # values, in a file's description of the graph


def as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double()).numpy()


class Weights:
    """A tensor that two different layers want, or a layer and an operation, is `contested`.

    A translation that finds such starts again, and uses them as plain parameters in `jn.ops`.
    """

    def __init__(self, module: nn.Module, contested: set[Tensor]) -> None:
        self.names = {tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self.contested, self._shunned = contested, set(contested)
        self.by_key: dict[str, Tensor] = {}  # for the network's keys
        self.frozen: set[str] = set()  # beyond those that need no gradient
        self.owners: dict[Tensor, Layer] = {}
        self._layers: dict[str, Layer] = {}
        self._values: dict[Any, tuple[Tensor, Value]] = {}

    def _claim(self, layer: Layer, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            self.by_key[f"{layer.name}.{key}".rstrip(".")] = tensor
            if tensor in self.names and self.owners.setdefault(tensor, layer) is not layer:
                self.contested.add(tensor)

    def path_of(self, tensors: Mapping[str, Any]) -> str | None:
        """Of the module that has these tensors under these names, if no one else wants them."""
        if not all(
            torch.is_tensor(each) and each in self.names and each not in self._shunned for each in tensors.values()
        ):
            return None
        paths = {
            self.names[each].rpartition(".")[0] if self.names[each].rpartition(".")[2] == key else None
            for key, each in tensors.items()
        }
        path = paths.pop() if len(paths) == 1 else None
        return "0" if path == "" else path  # a module by itself is a network's first layer

    def layer(self, kind: str, tensors: Mapping[str, Any], name: str | None = None, /, **options: Any) -> Layer | None:
        """With these tensors as its parameters, but for any that is None. None if they cannot be a layer's."""
        tensors = {key: each for key, each in tensors.items() if each is not None}
        if (name := name or self.path_of(tensors)) is None:
            return None
        layer = create_layer(kind, **options, name=name)
        earlier = self._layers.setdefault(name, layer)
        layer = earlier if type(earlier) is type(layer) and earlier._options() == layer._options() else layer
        self._claim(layer, tensors)
        return layer

    def value(self, tensor: Tensor) -> Value:
        key = id(tensor), tensor._version
        if key not in self._values:
            self._values[key] = tensor, self._new_value(tensor)  # which keeps its id from being used again
        return self._values[key][1]

    def _new_value(self, tensor: Tensor) -> Value:
        is_learned = isinstance(tensor, nn.Parameter)
        if not is_learned and tensor.numel() <= _LARGEST_CONSTANT:
            return whole(as_node(as_array(tensor)))
        if not is_learned and not tensor.isfinite().all():  # as in a mask; a state dict holds only finite numbers
            kinds, finite = (
                self.value(each).node
                for each in (tensor.isinf() * tensor.sign().nan_to_num(), tensor.nan_to_num(0, 0, 0))
            )
            return whole(ops.where(kinds, kinds * np.inf, finite))
        name = self.names.get(tensor, f"constant:{len(self.by_key)}")
        layer = Weight(tuple(tensor.shape), is_weight=tensor.ndim > 1, learned=is_learned, name=name)
        self._claim(layer, {"": tensor})
        return whole(layer())
