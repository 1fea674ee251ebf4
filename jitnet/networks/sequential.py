"""A chain of layers."""

from collections.abc import Iterable, Sequence
from typing import Any

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError
from jitnet.ir.nodes import Input, Node
from jitnet.layers.base import LAYERS, Layer
from jitnet.layers.module import Module
from jitnet.layers.specs import LayerLike, layer_at, reused, to_spec
from jitnet.networks import assembly
from jitnet.networks.graph import Graph
from jitnet.networks.network import Network


def _with_graphs_for_modules(chain: list[Layer], node: Node, seed: int | None, dtype: Any) -> list[Layer]:
    """A module is saved as the graph that it builds, which here becomes a nested network."""
    graphs: dict[Layer, Layer] = {}
    for position, layer in enumerate(chain):
        if isinstance(layer, Module) and layer not in graphs:
            x, name, layer.name = Input(node.shape), layer.name, None
            own_seed = None if seed is None else checks.integer("seed", seed, 0) + position + 1
            graphs[layer], layer.name = Graph(x, layer(x), seed=own_seed, dtype=dtype, name=name), name
        node = graphs.get(layer, layer)(node)
    return [graphs.get(layer, layer) for layer in chain]


@LAYERS.register("sequential")
class Sequential(Network):
    """Layers that each take the output of the one before.

    Args:
        layers: Layers, registered names such as "relu", or mappings such as {"type": "dense", "units": 8}.
        input_shape: The shape of one sample, channels last. A first size of None allows sequences of any length.
        seed: Fixes the first weights and dropout, and by default a trainer's shuffling and split.
        dtype: "float32" or "float64".
    """

    def __init__(
        self,
        layers: Iterable[LayerLike],
        input_shape: int | Sequence[int | None],
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        device: str = "cpu",
        name: str | None = None,
    ) -> None:
        if isinstance(layers, Layer | str) or not isinstance(layers, Iterable):
            raise ArgumentTypeError(f"layers must be a list, got {layers!r}.")
        self._chain = [layer_at(position, given) for position, given in enumerate(layers)]
        if not self._chain:
            raise ArgumentError("layers is empty: a network needs at least one.")
        inner = self._chain[0]
        first = node = Input(input_shape, inner._inputs[0].dtype.name.lower() if isinstance(inner, Network) else None)
        if any(isinstance(layer, Module) for layer in self._chain):
            self._chain = _with_graphs_for_modules(self._chain, first, seed, dtype)
        named = assembly.name_layers(self._chain)
        for layer in self._chain:
            node = layer(node)  # type: ignore[assignment]
        super().__init__(named, [first], [node], seed, dtype, device, name)

    @property
    def layers(self) -> list[Layer]:
        return list(self._chain)

    def _options(self) -> dict[str, Any]:
        first, names = assembly.first_positions(self._chain), self._names
        specs = [
            to_spec(layer, names) if first[layer] == position else {"reuse": names[layer]}
            for position, layer in enumerate(self._chain)
        ]
        return {"layers": specs, "input_shape": self.input_shape, "seed": self.seed, "dtype": self.dtype.name}

    @classmethod
    def _from_options(cls, kind: str, options: dict[str, Any]) -> Layer:
        specs = options.get("layers")
        layers: list[Layer] = []
        if not isinstance(specs, list):
            return super()._from_options(kind, options)
        for position, spec in enumerate(specs):
            is_reuse = isinstance(spec, dict) and "reuse" in spec
            layers.append(reused(layers, spec["reuse"]) if is_reuse else layer_at(position, spec))
        return super()._from_options(kind, {**options, "layers": layers})

    def _ending_at(self, ends: list[Node]) -> Network:
        layers = self._chain[: self._nodes.index(ends[0])]
        return Sequential(layers, self.input_shape, seed=self.seed, dtype=self.dtype, device=self.device)
