"""A layer or a whole model, written as ordinary Python."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jitnet.core.errors import ArgumentTypeError
from jitnet.engine.parameters import Parameter as Held
from jitnet.layers.base import Layer
from jitnet.layers.custom_parameter import Parameter


class Module(Layer):
    """Keep layers, modules and `jn.Parameter`s in attributes, or in lists and dicts there, and write `forward`.

    `forward` runs once for each call, on graph nodes. The network keeps the graph that it built, and not the module.
    """

    def __new__(cls, *values: Any, **named: Any) -> "Module":
        module = super().__new__(cls)
        Layer.__init__(module)  # so that a constructor need not
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @abstractmethod
    def forward(self, *inputs: Any, **options: Any) -> Any:
        """From nodes to a node, or to several."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(each, "__array__") for each in inputs[:1]):
            raise ArgumentTypeError(
                f"Calling {type(self).__name__} builds a graph, so it takes nodes and not data: x = jn.Input(shape); "
                "net = jn.Graph(x, module(x)); net.predict(data)."
            )
        result = self.forward(*inputs, **options)
        for path, layer in reversed(list(_members(vars(self), "", {id(self)}))):  # the first way to a layer wins
            layer._path = self, path
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _members(holder: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Layer]]:
    for key, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if id(value) in seen or key == "_path":
            continue
        if isinstance(value, Module | Mapping | list | tuple):
            inner = vars(value) if isinstance(value, Module) else value
            yield from _members(inner, f"{prefix}{key}.", seen | {id(value)})
        elif isinstance(value, Layer | Parameter):
            yield f"{prefix}{key}", value if isinstance(value, Layer) else value._as_node().layer


def take_paths(layers: Sequence[Layer]) -> dict[Layer, str]:
    """The names of the layers that lie in modules. With several modules, or a named one, they begin with its name."""
    paths = {layer: layer._path for layer in layers if layer._path}
    modules, counts, prefixes = list(dict.fromkeys(module for module, _ in paths.values())), Counter[str](), {}
    for module in modules:
        kind = type(module).__name__.lower()
        numbered = f"{kind}_{counts[kind]}" if counts[kind] else kind
        name = module.name or (numbered if len(modules) > 1 else "")
        prefixes[module], counts[kind] = f"{name}." if name else "", counts[kind] + 1
    return {layer: prefixes[module] + path for layer, (module, path) in paths.items()}


class LayerGroup(Layer):
    """A network's layers whose names begin alike, as those of one module do."""

    def __init__(self, name: str, layers: Mapping[str, Layer]) -> None:
        super().__init__(name=name)
        self._layers = layers

    def _named_parameters(self) -> Iterator[tuple[str, Held]]:
        for name, layer in self._layers.items():
            yield from ((f"{name}.{key}".rstrip("."), each) for key, each in layer._named_parameters())

    def __repr__(self) -> str:
        return f"{len(self._layers)} layers"
