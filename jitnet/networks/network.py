"""What `Sequential` and `Graph` have in common: everything but how the layers are joined."""

import copy
import numbers
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jitnet import ops
from jitnet.compiler.timeline import Timeline
from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.engine.devices import device_named
from jitnet.engine.parameters import Parameter
from jitnet.engine.rounding import checked_precision
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import TimeUse
from jitnet.layers.base import Layer
from jitnet.layers.module import LayerGroup
from jitnet.layers.specs import to_spec
from jitnet.networks import assembly, limits, sharing, state
from jitnet.networks.internals import Internals
from jitnet.networks.probabilities import apply_link
from jitnet.networks.stream import Stream
from jitnet.networks.summary import Summary, node_names, summarize
from jitnet.ops.functions.fixing import hold_fixed
from jitnet.ops.functions.loops import readable
from jitnet.storage.archive import ATTACHED, read_tensors, write_archive
from jitnet.storage.files import PathLike
from jitnet.storage.int8 import with_codes


def one_or_list(members: list[Any]) -> Any:
    return members[0] if len(members) == 1 else members


def _inside(name: str, layers: Mapping[str, Layer]) -> dict[str, Layer]:
    return {key.removeprefix(name + "."): layer for key, layer in layers.items() if key.startswith(name + ".")}


def require_network(net: Any) -> "Network":
    if not isinstance(net, Network):
        raise ArgumentTypeError(f"Expected a jn.Sequential or a jn.Graph, got {type(net).__name__}.")
    return net


class Network(Layer):
    """Layers with their weights. Where there are several inputs or outputs, every method takes and gives lists."""

    def __init__(
        self,
        layers: dict[str, Layer],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        seed: int | None,
        dtype: Any,
        device: str,
        name: str | None,
    ) -> None:
        super().__init__(name=name)
        self.dtype = assembly.as_dtype(dtype)
        self.seed = int(np.random.default_rng().integers(2**63)) if seed is None else checks.integer("seed", seed, 0)
        self._nodes = in_order([*inputs, *outputs])  # first, so that pickle meets each node before its users
        self._inputs, self._outputs, self._layers = list(inputs), list(outputs), layers
        self._layer_count = limits.count_layers(self._nodes)
        self._require_like_shared(device_named(device).name)

        fresh = assembly.make_parameters(self._nodes)
        assembly.choose_layouts(self._nodes)
        limits.require_room(fresh, self.dtype)
        links = [y.layer._internals.links[0] if isinstance(y.layer, Network) else None for y in outputs]
        self._internals: Internals = Internals(links, self.seed)
        self._expand()
        if self._internals.timeline.is_open:
            hint = "Give the input a fixed length."
            self._internals.timeline.require(TimeUse.ALL_STEPS, "Sequences of any length", hint)
        self._settle(device, has_layout=False)
        rng = np.random.default_rng(self.seed)
        for parameter in fresh:
            parameter.initialize(rng)
        for layer in layers.values():
            layer._in_network = True
        self._internals.random_state = int(rng.integers(2**62))

    def _require_like_shared(self, device: str) -> None:
        for name, layer in self._layers.items():
            if isinstance(layer, Network):
                if layer.dtype != self.dtype:
                    raise ArgumentError(f"The network {name!r} is {layer.dtype}, but this one is {self.dtype}.")
                continue
            for store in filter(None, (each.store for _, each in layer._named_parameters())):
                if store.users and (store.dtype != self.dtype or store.device.name != device):
                    raise ArgumentError(
                        f"Layer {name!r} is shared with another network, so this one needs the same dtype="
                        f'"{store.dtype}" and device="{store.device.name}". Use layer.copy() for separate weights.'
                    )

    def _expand(self) -> None:
        self._internals.set_graph(Timeline(self._inputs, assembly.expanded(self._outputs)), self._named_parameters())

    def _networks(self) -> list["Network"]:
        """This network, and then all that are nested in it."""
        return [self, *(layer for _, layer in self._named_layers() if isinstance(layer, Network))]

    def _settle(self, device: str, *, has_layout: bool) -> None:
        networks = [each._internals for each in self._networks()]
        sharing.settle(networks, self.dtype, device_named(device), has_layout=has_layout)

    @property
    def device(self) -> str:
        return self._internals.device

    def to(self, device: str) -> Self:
        """Move to "cpu" or "cuda", in place. Trainers, optimizers and networks that share its layers follow."""
        if device_named(device).name != self.device:
            self._settle(device, has_layout=True)
        return self

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._expand()
        self._settle(self.device, has_layout=True)

    # Structure

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers.values())

    @property
    def input_shape(self) -> Any:
        return one_or_list(self._internals.input_shapes)

    @property
    def output_shape(self) -> Any:
        return one_or_list(self._internals.output_shapes)

    def __getitem__(self, name: str | int) -> Layer:
        """A layer by name or position. A name such as "encoder.0" reaches into a nested network or a module."""
        if not isinstance(name, str | numbers.Integral):
            raise ArgumentTypeError(f"A layer is chosen by one name or position, got {name!r}.")
        if not isinstance(name, str) and -len(self.layers) <= name < len(self.layers):
            return self.layers[name]
        if name in self._layers:
            return self._layers[str(name)]
        named = dict(self._named_layers())
        if name not in named and (inside := _inside(str(name), named)):
            return LayerGroup(str(name), inside)
        if name not in named:
            raise UnknownNameError(f"The network has no layer {name!r}. {suggest(name, named)}")
        return named[str(name)]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @property
    def _names(self) -> dict[Layer, str]:
        """A shared layer without a name of its own may have another one in each network."""
        return {layer: name for name, layer in self._layers.items()}

    def _named_layers(self) -> Iterator[tuple[str, Layer]]:
        for name, layer in self._layers.items():
            yield name, layer
            if isinstance(layer, Network):
                yield from ((f"{name}.{inner}", each) for inner, each in layer._named_layers())

    def _named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        for name, layer in self._layers.items():
            yield from ((f"{name}.{key}" if key else name, parameter) for key, parameter in layer._named_parameters())

    def summary(self) -> Summary:
        """A table of the layers with their output shapes and parameter counts, as text to print."""
        return summarize(self._nodes, self._names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._layers)} layers)"

    def freeze(self, *names: str | int) -> Self:
        """Stop the named layers, or all, from changing: no updates, no decay and no new statistics."""
        return self._set_frozen(names, True)

    def unfreeze(self, *names: str | int) -> Self:
        return self._set_frozen(names, False)

    def _set_frozen(self, names: Sequence[str | int], frozen: bool) -> Self:
        layers = [self[name] for name in names] or [self]
        self._internals.store.set_frozen([each for layer in layers for _, each in layer._named_parameters()], frozen)
        return self

    def up_to(self, name: str | int) -> "Network":
        """An independent copy that ends with the named layer, or with any other node that `summary` names.

        A value within `ops.scan` is given for every step, and one within `ops.while_loop` for the last.
        """
        names = list(node_names(self._nodes, self._names).values())
        if name not in names and self[name] not in self._layers.values():
            raise ArgumentError(f"{name!r} is inside a nested network. Call up_to on that network.")
        name = name if name in names else self._names[self[name]]
        twin = copy.deepcopy(self)
        ends = [readable(node, twin._nodes) for node, own in zip(twin._nodes, names, strict=True) if own == name]
        for key, layer in twin._layers.items():
            layer._name, layer._has_own_name = key, True  # so that the keys of the state dict stay
        part = twin._ending_at(ends)
        links = dict(zip(twin._outputs, twin._internals.links, strict=True))
        part._internals.links = [links.get(end, own) for end, own in zip(ends, part._internals.links, strict=False)]
        return part.copy()  # which leaves the later layers' weights behind

    def astype(self, dtype: Any) -> Self:
        """An independent copy in "float32" or "float64"."""
        twin = self.copy()
        for network in twin._networks():
            vars(network)["dtype"] = assembly.as_dtype(dtype)
        twin._settle(twin.device, has_layout=True)
        return twin

    @abstractmethod
    def _ending_at(self, ends: list[Node]) -> "Network": ...

    # As a layer of another network

    def __call__(self, inputs: Node | Sequence[Node], *, trainable: bool = True) -> Node:
        """Apply it in a graph. If not `trainable`, that graph uses its present weights and never changes them."""
        result = super().__call__(inputs)
        return result if checks.flag("trainable", trainable) else hold_fixed(result, *result.inputs)

    @property
    def _input_count(self) -> int:  # type: ignore[override]
        return len(self._inputs)

    def _check(self, *inputs: Node) -> None:
        for x, own in zip(inputs, self._inputs, strict=False):
            if x.shape[1:] != own.shape[1:] or own.shape[0] not in (None, x.shape[0]):
                raise ShapeError(f"it was built for {self.input_shape}.")
        if len(self._outputs) > 1:
            raise ShapeError("a network with several outputs cannot be a layer of another.")

    def _forward(self, *inputs: Node) -> Node:
        with_types = (ops.astype(x, own.dtype.name.lower()) for x, own in zip(inputs, self._inputs, strict=True))
        return assembly.expanded(self._outputs, dict(zip(self._inputs, with_types, strict=True)))[0]

    # Running

    def predict(self, x: Any, *, lengths: Any = None, batch_size: int | None = None, precision: str = "full") -> Any:
        """The last layer's output for each sample. Several threads may call it at once.

        Sequences of different lengths come as a list of arrays, or padded and with their `lengths`. An output that is
        a sequence takes the same form, with zeros for padding. `precision` is "full", "bf16" or "int8".
        """
        return self._predict(x, lengths, batch_size, precision, [None] * len(self._internals.links))

    def predict_proba(
        self, x: Any, *, lengths: Any = None, batch_size: int | None = None, precision: str = "full"
    ) -> Any:
        """Probabilities in the shape of `predict`'s result.

        An output of Softmax or Sigmoid is one already. Others get a sigmoid if they are a single value or were trained
        with binary cross-entropy, and otherwise a softmax.
        """
        return self._predict(x, lengths, batch_size, precision, self._internals.probability_links())

    def _predict(
        self, x: Any, lengths: Any, batch_size: int | None, precision: str, links: Sequence[str | None]
    ) -> Any:
        if precision != "full":
            checked_precision(precision, self.dtype, self.device)
        is_plain = lengths is None and batch_size is None and type(x) is np.ndarray
        if is_plain and (y := self._internals.plans.serve(x, precision)) is not None:
            return apply_link(links[0], y)
        inputs = self._internals.check_inputs(x, lengths)
        results = self._internals.plans.predict(inputs, batch_size, precision)
        linked = zip(map(apply_link, links, results), inputs.output_spans, strict=True)
        return one_or_list([spans.as_given(result) if spans else result for result, spans in linked])

    def stream(self) -> Stream:
        """A state of its own on these weights, to be stepped one input at a time."""
        return Stream(self)

    def forward(self, x: Any, training: bool = False, *, lengths: Any = None) -> Any:
        """The output for one batch, keeping what `backward` needs. NaN is passed on, not refused."""
        inputs = self._internals.check_inputs(x, lengths, finite=False)
        outputs = self._internals.plans.forward(inputs, checks.flag("training", training), self._internals.random_state)
        self._internals.random_state += bool(training)
        return one_or_list(outputs)

    def backward(self, dout: Any, accumulate: bool = False) -> Any:
        """From the gradient of the latest `forward`'s output, work out the parameters' and return the input's."""
        flat = self._internals.flat
        earlier = flat.gradients.copy() if accumulate else None
        results = self._internals.plans.backward(dout, self._internals.output_shapes)
        self._internals.note_gradients(accumulated=accumulate)
        if earlier is not None:
            for part in flat.parts:
                flat.gradients[part] += earlier[part]
            self._internals.store.note_unlisted_gradients()
        return one_or_list(results)

    # Weights

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all parameters and statistics, with PyTorch's keys and layouts."""
        return state.copies_of(dict(self._named_parameters()), "value")

    def load_state_dict(
        self, state_dict: Mapping[str, Any] | PathLike, strict: bool = True, *, channels_last: bool = False
    ) -> state.SkippedKeys:
        """Take over arrays, PyTorch tensors, or those in a safetensors file.

        With `strict=False`, missing and unknown keys are skipped. `channels_last=True` says that weights from PyTorch
        were made for the order in which the network flattens images.
        """
        if isinstance(state_dict, str | os.PathLike):
            state_dict, metadata = read_tensors(state_dict)
            state_dict = {key: array for key, array in state_dict.items() if not key.startswith(ATTACHED)}
            is_foreign = metadata.get("format") != "jitnet"
        else:
            is_foreign = state.is_from_pytorch(state_dict)
        parameters = dict(self._named_parameters())
        if not checks.flag("channels_last", channels_last) and is_foreign:
            state.require_pytorch_order(self._internals.timeline.nodes, parameters, state_dict)
        skipped = state.assign(parameters, "value", state_dict, strict)
        self._internals.store.note_new_weights()
        return skipped

    def blend(self, source: "Network", share: float) -> None:
        """Move every parameter and statistic this share of the way to those of a network like it. 1 copies them."""
        self._internals.blend(require_network(source)._internals, checks.number("share", share, minimum=0, maximum=1))

    def _learned(self) -> dict[str, Parameter]:
        own = set(self._internals.parameters.values())
        return {key: parameter for key, parameter in self._named_parameters() if parameter.learned and parameter in own}

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the latest gradients, keyed and laid out like the state dict. Those of frozen layers are zero."""
        self._internals.require_whole_gradients()
        return state.copies_of(self._learned(), "gradient")

    def set_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Replace all the gradients, for an optimizer's next `step`."""
        state.assign(self._learned(), "gradient", gradients, strict=True)
        self._internals.store.note_unlisted_gradients()
        self._internals.note_gradients()

    # Files

    def _description(self) -> dict[str, Any]:
        """Everything but the weights, as JSON can hold it."""
        frozen = [key for key, parameter in self._named_parameters() if parameter.frozen]
        first_keys = {parameter: key for key, parameter in reversed(list(self._named_parameters()))}
        tied = {key: first_keys[each] for key, each in self._named_parameters() if key != first_keys[each]}
        optional = {"recipe": self._internals.recipe, "tied": tied}
        description = {"architecture": to_spec(self), "links": self._internals.links, "frozen": frozen}
        return description | {key: value for key, value in optional.items() if value}

    def _tie(self, tied: Mapping[str, str]) -> None:
        """Put the parameter of each value in the place of its key's. A file describes nested networks one by one."""
        parameters = dict(self._named_parameters())
        replacements = {parameters[key]: parameters[first] for key, first in tied.items()}
        if any((a.shape, a.axes, a.is_sparse) != (b.shape, b.axes, b.is_sparse) for a, b in replacements.items()):
            raise ShapeError("its tied parameters are not alike.")
        for _, layer in self._named_layers():
            layer._parameters = {key: replacements.get(each, each) for key, each in layer._parameters.items()}
        for network in self._networks():
            network._expand()
            network._internals.move_into(network._internals.store)

    def save(self, path: PathLike, *, precision: str = "full") -> None:
        """Write the architecture and the weights to one safetensors file, which `jitnet.load` reads.

        With `precision="int8"` the weight matrices are rounded to 8 bits, which takes a quarter of the bytes.
        """
        attached = {ATTACHED + key: array for key, array in self._internals.attachments.items()}
        arrays = self.state_dict() | attached
        if checks.choice("precision", precision, ("full", "int8")) == "int8":
            weights = {key for key, each in self._named_parameters() if each.is_weight and each.learned}
            arrays = with_codes(arrays, weights | {key for key in attached if key.endswith(".weight")})
        write_archive(path, arrays, self._description())
