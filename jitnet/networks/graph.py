"""Layers joined in any way that has no loops."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.ir.nodes import DType, Input, Node, in_order
from jitnet.ir.sizes import describe, is_per_sample
from jitnet.layers.base import LAYERS, Layer
from jitnet.layers.specs import layer_at, reused, to_spec
from jitnet.networks import assembly
from jitnet.networks.network import Network
from jitnet.ops import calls


def _as_nodes(name: str, given: Any, kind: type[Node], meaning: str) -> list[Node]:
    nodes = list(given) if isinstance(given, list | tuple) else [given]
    if not nodes or not all(isinstance(node, kind) for node in nodes):
        raise ArgumentTypeError(f"{name} must be {meaning} or a list of them, got {given!r}.")
    return nodes


@LAYERS.register("graph")
class Graph(Network):
    """A network with branches, shared layers, or several inputs and outputs.

        x = jn.Input((8,))
        net = jn.Graph(x, jn.Add()([x, jn.Dense(8, activation="relu")(x)]))

    The other arguments are those of `Sequential`.
    """

    def __init__(
        self,
        inputs: Node | Sequence[Node],
        outputs: Node | Sequence[Node],
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        device: str = "cpu",
        name: str | None = None,
    ) -> None:
        starts = _as_nodes("inputs", inputs, Input, "a jn.Input")
        ends = _as_nodes("outputs", outputs, Node, "a layer's output")
        nodes = in_order(ends)
        if len(set(starts)) < len(starts):
            raise ArgumentError("inputs lists the same jn.Input twice.")
        for node in nodes:
            if node.layer is None and node not in starts:
                raise ArgumentError(f"The outputs depend on an Input of shape {node.shape} that is not in inputs.")
        for position, node in enumerate(starts):
            if node not in nodes:
                raise ArgumentError(f"No output depends on inputs[{position}].")
        for position, node in enumerate(ends):
            if not is_per_sample(node.dims):
                raise ShapeError(
                    f"An output needs the batch as its first axis and no other, but outputs[{position}] is "
                    f"{describe(node.dims)}. Work that out in a loss function."
                )
        layers = list(dict.fromkeys(node.layer for node in nodes if isinstance(node.layer, Layer)))
        super().__init__(assembly.name_layers(layers), starts, ends, seed, dtype, device, name)

    def _options(self) -> dict[str, Any]:
        labels = {node: f"input:{position}" for position, node in enumerate(self._inputs)}
        names = self._names
        specs: list[dict[str, Any]] = []
        seen: set[Layer] = set()
        for node in self._nodes:
            if node.layer:
                if not isinstance(node.layer, Layer):
                    labels[node] = f"op:{len(specs)}"
                    spec = {**calls.to_spec(node), "name": labels[node]}
                elif node.layer in seen:
                    labels[node] = f"{names[node.layer]}:{len(specs)}"
                    spec = {"reuse": names[node.layer], "name": labels[node]}
                else:
                    labels[node] = names[node.layer]
                    spec = {**to_spec(node.layer, names), "name": labels[node]}
                seen.add(node.layer)
                specs.append({**spec, "from": [labels[source] for source in node.inputs]})
        inputs = {labels[node]: node.shape for node in self._inputs}
        outputs = [labels[node] for node in self._outputs]
        options = {"inputs": inputs, "layers": specs, "outputs": outputs, "seed": self.seed, "dtype": self.dtype.name}
        dtypes = {labels[node]: node.dtype.name.lower() for node in self._inputs if node.dtype is not DType.FLOAT}
        return options | ({"input_dtypes": dtypes} if dtypes else {})

    @classmethod
    def _from_options(cls, kind: str, options: dict[str, Any]) -> Layer:
        """`inputs` maps names to shapes. Each of `layers` takes those named in its `from`, or else the one before.

        One with an `op` in place of a `type` calls that function of `jn.ops`.
        """
        if "layers" not in options:
            return super()._from_options(kind, options)
        options = dict(options)
        shapes, specs = options.pop("inputs", None), options.pop("layers")
        if not (isinstance(shapes, Mapping) and shapes and isinstance(specs, list)):
            raise ArgumentTypeError("A graph needs `inputs`, which maps names to shapes, and a list of `layers`.")
        dtypes = options.pop("input_dtypes", {})
        if not (isinstance(dtypes, Mapping) and dtypes.keys() <= shapes.keys()):
            raise ArgumentTypeError("A graph's `input_dtypes` must map names from its `inputs` to types.")
        nodes: dict[str, Node] = {str(label): Input(shape, dtypes.get(label)) for label, shape in shapes.items()}
        inputs = list(nodes.values())

        def find(labels: Any) -> list[Node]:
            if labels is None:
                return [next(reversed(nodes.values()))]
            labels = [str(label) for label in (labels if isinstance(labels, list) else [labels])]
            for label in labels:
                if label not in nodes:
                    raise UnknownNameError(f"No input or earlier layer is named {label!r}. {suggest(label, nodes)}")
            return [nodes[label] for label in labels]

        layers: list[Layer] = []
        for position, given in enumerate(specs):
            spec = dict(given) if isinstance(given, Mapping) else {"type": given}
            takes_none = spec.get("op") == "constant" or spec.get("type") == "parameter"
            sources = find(spec.pop("from", [] if takes_none else None))
            label = str(spec.get("name") or position)
            if label in nodes:
                raise ArgumentError(f"Two layers are named {label!r}.")
            if "op" in spec and "type" not in spec:
                nodes[label] = calls.from_spec({key: spec[key] for key in spec if key != "name"}, sources)
                continue
            layer = reused(layers, spec["reuse"]) if "reuse" in spec else layer_at(position, spec | {"name": label})
            layers.append(layer)
            nodes[label] = layer(sources)
        return super()._from_options(kind, {**options, "inputs": inputs, "outputs": find(options.get("outputs"))})

    def _ending_at(self, ends: list[Node]) -> Network:
        inputs = [node for node in self._inputs if node in in_order(ends)]
        return Graph(inputs, ends, seed=self.seed, dtype=self.dtype, device=self.device)
