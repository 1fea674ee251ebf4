"""What `Sequential` and `Graph` have in common: everything but how the layers are joined."""

import copy
import functools
import numbers
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.core.threads import get_threads
from jitnet.engine.devices import device_named
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.engine.pool import Loan, Pool, capacity_for, steps_for
from jitnet.layers.activations import Sigmoid, Softmax
from jitnet.layers.base import Input, Layer, Node, in_order
from jitnet.layers.specs import to_spec
from jitnet.networks import assembly
from jitnet.networks.inputs import Inputs, batches_of, check_inputs, check_values
from jitnet.networks.passes import Prediction, RoundTrip
from jitnet.networks.probabilities import apply_link
from jitnet.networks.stream import Stream
from jitnet.networks.summary import Summary, summarize
from jitnet.networks.timeline import Timeline
from jitnet.networks.tracing import Trace
from jitnet.networks.weights import Weights
from jitnet.storage.archive import write_archive
from jitnet.storage.files import PathLike

_PREDICTION_BATCH = 256
_PREDICTION_VALUES = 1 << 24  # in the widest tensor of a batch, which keeps large images within memory


def one_or_list(members: list[Any]) -> Any:
    return members[0] if len(members) == 1 else members


def require_network(net: Any) -> "Network":
    if not isinstance(net, Network):
        raise ArgumentTypeError(f"Expected a jn.Sequential or a jn.Graph, got {type(net).__name__}.")
    return net


class Network(Weights):
    """Layers with their weights. Where there are several inputs or outputs, every method takes and gives lists."""

    device: str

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
        device_named(device)
        self.seed = int(np.random.default_rng().integers(2**63)) if seed is None else checks.integer("seed", seed, 0)
        self._nodes = in_order([*inputs, *outputs])  # first, so that pickle meets each node before its users
        self._inputs, self._outputs, self._layers = list(inputs), list(outputs), layers
        self.input_shapes, self.output_shapes = [x.shape for x in inputs], [y.shape for y in outputs]
        self._layer_count = assembly.count_layers(self._nodes)
        self.index_limits = assembly.index_limits(inputs, self._expanded_outputs(inputs))
        for layer in layers.values():
            if isinstance(layer, Network) and layer.dtype != self.dtype:
                raise ArgumentError(f"The network {layer.name!r} is {layer.dtype}, but this one is {self.dtype}.")

        fresh = assembly.make_parameters(self._nodes)
        assembly.require_room(fresh, self.dtype)
        self._move_to(device)
        rng = np.random.default_rng(self.seed)
        for parameter in fresh:
            parameter.outside_view(parameter.value)[...] = parameter.initializer(rng, parameter.shape)
        for layer in layers.values():
            layer.in_network = True
        self.random_state = int(rng.integers(2**62))  # counts training passes, for dropout
        self.recipe: dict[str, Any] | None = None  # how `jitnet train` got from raw files to it and back
        # How the training loss made probabilities of each output
        self.links: list[str | None] = [y.layer.links[0] if isinstance(y.layer, Network) else None for y in outputs]

    def _move_to(self, device: str) -> None:
        self._move_into(ParameterStore([each for _, each in self.named_parameters()], self.dtype, device_named(device)))

    def to(self, device: str) -> Self:
        """Move to "cpu" or "cuda", in place. Trainers and optimizers follow."""
        if device_named(device) is not self.store.device:
            if self.in_network:
                raise StateError("This network shares its weights with the one around it. Move that one.")
            has_gradients = self.store.has_gradients
            self._move_to(device)
            self.store.has_gradients = has_gradients
        return self

    def _move_into(self, store: ParameterStore) -> None:
        self.store, vars(self)["device"] = store, store.device.name
        self._predictions: Pool[Prediction] = Pool(32)
        self._round_trips: Pool[RoundTrip] = Pool(4)
        self._awaiting_backward: tuple[Hashable, RoundTrip, int] | None = None
        for layer in self._layers.values():
            if isinstance(layer, Network):
                layer._move_into(store)

    def __getstate__(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if key != "timeline"}
        return {**kept, "store": None, "_awaiting_backward": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._move_to(self.device)

    # Structure

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers.values())

    @property
    def input_shape(self) -> Any:
        return one_or_list(self.input_shapes)

    def __getitem__(self, name: str | int) -> Layer:
        """A layer by name or position. A name such as "encoder.0" reaches into a nested network."""
        if not isinstance(name, str | numbers.Integral):
            raise ArgumentTypeError(f"A layer is chosen by one name or position, got {name!r}.")
        if not isinstance(name, str) and -len(self.layers) <= name < len(self.layers):
            return self.layers[name]
        named = dict(self._named_layers())
        if name not in named:
            raise UnknownNameError(f"The network has no layer {name!r}. {suggest(name, named)}")
        return named[str(name)]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def _named_layers(self) -> Iterator[tuple[str, Layer]]:
        for name, layer in self._layers.items():
            yield name, layer
            if isinstance(layer, Network):
                yield from ((f"{name}.{inner}", each) for inner, each in layer._named_layers())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        for name, layer in self._layers.items():
            yield from ((f"{name}.{key}", parameter) for key, parameter in layer.named_parameters())

    def summary(self) -> Summary:
        """A table of the layers with their output shapes and parameter counts, as text to print."""
        return summarize(self._nodes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._layers)} layers)"

    def freeze(self, *names: str | int) -> Self:
        """Stop the named layers, or all, from changing: no updates, no decay and no new statistics."""
        return self._set_frozen(names, True)

    def unfreeze(self, *names: str | int) -> Self:
        return self._set_frozen(names, False)

    def _set_frozen(self, names: Sequence[str | int], frozen: bool) -> Self:
        for layer in [self[name] for name in names] or [self]:
            for _, parameter in layer.named_parameters():
                parameter.frozen = frozen
                if frozen:
                    parameter.gradient[...] = 0
        self.store.freezes += 1
        return self

    def up_to(self, name: str | int) -> "Network":
        """An independent copy that ends with the named layer."""
        if self[name] not in self._layers.values():
            raise ArgumentError(f"{name!r} is inside a nested network. Call up_to on that network.")
        twin = copy.deepcopy(self)
        ends = [node for node in twin._nodes if node.layer is twin[name]]
        for layer in twin:
            layer.in_network, layer.has_own_name = False, True  # so that the keys of the state dict stay
        part = twin._ending_at(ends)
        links = dict(zip(twin._outputs, twin.links, strict=True))
        part.links = [links.get(end, own) for end, own in zip(ends, part.links, strict=False)]
        return part

    def astype(self, dtype: Any) -> Self:
        """An independent copy in "float32" or "float64"."""
        twin = self.copy()
        for layer in (twin, *dict(twin._named_layers()).values()):
            if isinstance(layer, Network):
                vars(layer)["dtype"] = assembly.as_dtype(dtype)
        twin.__setstate__({})
        return twin

    @abstractmethod
    def _ending_at(self, ends: list[Node]) -> "Network": ...

    # As a layer of another network

    @property
    def input_count(self) -> int:  # type: ignore[override]
        return len(self._inputs)

    def output_shape(self, *shapes: Shape) -> Shape:
        for shape, own in zip(shapes, self.input_shapes, strict=False):
            if shape[1:] != own[1:] or own[0] not in (None, shape[0]):
                raise ShapeError(f"it was built for {self.input_shape}.")
        if len(self._outputs) > 1:
            raise ShapeError("a network with several outputs cannot be a layer of another.")
        return self._expanded_outputs([Input(shape) for shape in shapes] or self._inputs)[0].shape

    open_output_shape = output_shape

    def expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        return self._expanded_outputs(inputs)[0]

    def _expanded_outputs(self, inputs: Sequence[Node]) -> list[Node]:
        new = dict(zip(self._inputs, inputs, strict=True))
        for node in self._nodes:
            if node.layer:
                sources = tuple(new[source] for source in node.inputs)
                shapes = [source.shape for source in sources]
                is_as_built = shapes == [source.shape for source in node.inputs]
                new[node] = node.layer.expand(
                    sources, node.shape if is_as_built else node.layer.open_output_shape(*shapes)
                )
        return [new[node] for node in self._outputs]

    # Plans

    @functools.cached_property
    def timeline(self) -> Timeline:  # type: ignore[override]
        return Timeline(self._inputs, self._expanded_outputs(self._inputs))

    def final_nodes(self) -> list[Node]:
        """What computes each output, with shorthands, nested networks and changes of shape looked through."""
        return [assembly.before_reshaping(node) for node in self.timeline.outputs]

    def begin_trace(self, capacity: int, *, before_final: Sequence[bool] = (), **options: Any) -> Trace:
        """`before_final` says, for each output, whether to stop short of its last layer. The rest goes to `Trace`."""
        outputs = list(self.timeline.outputs)
        for index in np.flatnonzero(before_final):
            outputs[index] = assembly.without_final(outputs[index])
        return Trace(self.store, Timeline(self._inputs, outputs), capacity, **options)

    def plan_key(self) -> Hashable:
        """Changes whenever earlier plans for this network stop being right."""
        return self.store, self.store.freezes, get_threads()

    def prediction(self, capacity: int, steps: int | None, *, carries: bool = False) -> Loan[Prediction]:
        def build() -> Prediction:
            return Prediction(
                self.begin_trace(capacity, training=False, with_backward=False, steps=steps, carries=carries)
            )

        return self._predictions.borrow((self.plan_key(), capacity, steps, carries), build)

    def prediction_batch(self, steps: int | None = None) -> int:
        """For sequences of up to `steps`."""
        widest = max(self.timeline.widest_step * (steps or 1), self.timeline.widest_sample)
        return min(_PREDICTION_BATCH, capacity_for(max(1, _PREDICTION_VALUES // widest)))

    def check_inputs(
        self, x: Any, lengths: Any = None, *, name: str = "x", finite: bool = True, in_steps: bool = False
    ) -> Inputs:
        return check_inputs(
            self.timeline, self.index_limits, self.dtype if finite else None, name, x, lengths, in_steps
        )

    # Running

    def predict(self, x: Any, *, lengths: Any = None, batch_size: int | None = None) -> Any:
        """The last layer's output for each sample. Several threads may call it at once.

        Sequences of different lengths come as a list of arrays, or padded and with their `lengths`. An output that is
        a sequence takes the same form, with zeros for padding.
        """
        return self._predict(x, lengths, batch_size, [None] * len(self.links))

    def predict_proba(self, x: Any, *, lengths: Any = None, batch_size: int | None = None) -> Any:
        """Probabilities in the shape of `predict`'s result.

        An output of Softmax or Sigmoid is one already. Others get a sigmoid if they are a single value or were trained
        with binary cross-entropy, and otherwise a softmax.
        """
        return self._predict(x, lengths, batch_size, self.probability_links())

    def probability_links(self) -> list[str | None]:
        """What `predict_proba` applies to each output."""
        return [
            None
            if isinstance(final.layer, Softmax | Sigmoid)
            else "sigmoid"
            if link == "sigmoid" or shape[-1] == 1
            else "softmax"
            for final, link, shape in zip(self.final_nodes(), self.links, self.output_shapes, strict=True)
        ]

    @functools.cached_property
    def _largest_plain_batch(self) -> int:
        return self.prediction_batch() * (len(self._inputs) == len(self._outputs) == 1)

    def _is_one_plain_batch(self, x: Any) -> bool:
        """The usual call of a server, in which the general way would take longer than a small network does."""
        is_plain = type(x) is np.ndarray and x.dtype.kind in "fiu" and x.shape[1:] == self.input_shapes[0]
        return is_plain and 0 < len(x) <= self._largest_plain_batch

    def _predict(self, x: Any, lengths: Any, batch_size: int | None, links: Sequence[str | None]) -> Any:
        if lengths is None and batch_size is None and self._is_one_plain_batch(x):
            check_values("x", x, self.index_limits[0], self.dtype)
            with self.prediction(capacity_for(len(x)), None) as plan:
                plan.inputs[0].array[: len(x)] = x
                plan.run(len(x))
                return apply_link(links[0], plan.outputs[0].array[: len(x)].copy())
        inputs, results = self.check_inputs(x, lengths), list[np.ndarray]()
        for rows, count, capacity, steps in batches_of(inputs, self.prediction_batch, batch_size):
            with self.prediction(capacity, steps) as plan:
                for port, array, spans in zip(plan.inputs, inputs.arrays, inputs.spans, strict=True):
                    port.fill(array, spans, rows)
                plan.run(count)
                outputs = list(zip(plan.outputs, inputs.output_spans, strict=True))
                results = results or [port.result(spans, inputs.count) for port, spans in outputs]
                for result, (port, spans) in zip(results, outputs, strict=True):
                    port.read(result, spans, rows, count)
        linked = zip(map(apply_link, links, results), inputs.output_spans, strict=True)
        return one_or_list([spans.as_given(result) if spans else result for result, spans in linked])

    def stream(self) -> Stream:
        """A state of its own on these weights, to be stepped one input at a time."""
        return Stream(self)

    def forward(self, x: Any, training: bool = False, *, lengths: Any = None) -> Any:
        """The output for one batch, keeping what `backward` needs. NaN is passed on, not refused."""
        inputs, training = self.check_inputs(x, lengths, finite=False), checks.flag("training", training)
        self._release_round_trip()
        capacity, steps = (
            capacity_for(inputs.count),
            None if inputs.lengths is None else int(steps_for(inputs.lengths.max())),
        )
        key = (self.plan_key(), capacity, steps, training)
        plan = self._round_trips.take(
            key, lambda: RoundTrip(self.begin_trace(capacity, training=training, with_backward=True, steps=steps))
        )
        outputs = plan.forward(inputs, self.random_state)
        if training:
            self.random_state += 1
            self.store.training_passes += 1
        self._awaiting_backward = (key, plan, self.store.version + self.store.freezes)
        return one_or_list(outputs)

    def backward(self, dout: Any, accumulate: bool = False) -> Any:
        """From the gradient of the latest `forward`'s output, work out the parameters' and return the input's."""
        if self._awaiting_backward is None:
            raise StateError("backward needs a forward of its own: call net.forward first.")
        _, plan, version = self._awaiting_backward
        if version != self.store.version + self.store.freezes:
            raise StateError("The weights have changed, or been frozen, since forward. Call net.forward again.")
        gradients = plan.given.check_like_outputs("dout", dout, self.output_shapes)
        earlier = self.flat(self.store.gradients).copy() if accumulate else None
        results = plan.backward(gradients)
        if earlier is not None:
            self.flat(self.store.gradients)[...] += earlier
        self._release_round_trip()
        self.store.has_gradients = True
        return one_or_list(results)

    def _release_round_trip(self) -> None:
        if self._awaiting_backward:
            self._round_trips.give_back(*self._awaiting_backward[:2])
            self._awaiting_backward = None

    # Files

    def description(self) -> dict[str, Any]:
        """Everything but the weights, as JSON can hold it."""
        frozen = [key for key, parameter in self.named_parameters() if parameter.frozen]
        return {"architecture": to_spec(self), "links": self.links, "frozen": frozen} | (
            {"recipe": self.recipe} if self.recipe else {}
        )

    def save(self, path: PathLike) -> None:
        """Write the architecture and the weights to one safetensors file, which `jitnet.load` reads."""
        write_archive(path, self.state_dict(), self.description())
