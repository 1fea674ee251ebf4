"""What `Sequential` and `Graph` have in common: everything but how the layers are joined."""

import copy
import functools
import math
import numbers
import warnings
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.core.threads import get_threads
from jitnet.data import arrays
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.engine.plan import Plan
from jitnet.engine.pool import Pool, capacity_for
from jitnet.layers.activations import Sigmoid, Softmax
from jitnet.layers.base import Backward, Layer, Node, in_order, positions_in
from jitnet.layers.shapes import Flatten
from jitnet.layers.specs import to_spec
from jitnet.networks import assembly, state
from jitnet.networks.passes import Prediction, RoundTrip
from jitnet.networks.summary import Summary, summarize
from jitnet.networks.tracing import Trace
from jitnet.storage.archive import write_archive
from jitnet.storage.files import PathLike

_PREDICTION_BATCH = 256
_PREDICTION_VALUES = 1 << 24  # in the widest tensor of a batch, which keeps large images within memory


def one_or_list(members: list[Any]) -> Any:
    return members[0] if len(members) == 1 else members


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
        self.device = checks.choice("device", device, ("cpu",))
        self.seed = int(np.random.default_rng().integers(2**63)) if seed is None else checks.integer("seed", seed, 0)
        self._nodes = in_order([*inputs, *outputs])  # first, so that pickle meets each node before its users
        self._inputs, self._outputs, self._layers = list(inputs), list(outputs), layers
        self.input_shapes, self.output_shapes = [x.shape for x in inputs], [y.shape for y in outputs]
        self.index_limits = assembly.index_limits(inputs, self._expanded_outputs(inputs))
        for layer in layers.values():
            if isinstance(layer, Network) and layer.dtype != self.dtype:
                raise ArgumentError(f"The network {layer.name!r} is {layer.dtype}, but this one is {self.dtype}.")

        fresh = assembly.make_parameters(self._nodes)
        self._move_into(ParameterStore([parameter for _, parameter in self.named_parameters()], self.dtype))
        rng = np.random.default_rng(self.seed)
        for parameter in fresh:
            parameter.outside_view(parameter.value)[...] = parameter.initializer(rng, parameter.shape)
        for layer in layers.values():
            layer.in_network = True
        self.random_state = int(rng.integers(2**62))  # counts training passes, for dropout
        # How the training loss made probabilities of each output
        self.links: list[str | None] = [y.layer.links[0] if isinstance(y.layer, Network) else None for y in outputs]

    def _move_into(self, store: ParameterStore) -> None:
        self.store = store
        self._predictions: Pool[Prediction] = Pool(16)
        self._round_trips: Pool[RoundTrip] = Pool(4)
        self._awaiting_backward: tuple[Hashable, RoundTrip, int] | None = None
        for layer in self._layers.values():
            if isinstance(layer, Network):
                layer._move_into(store)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "store": None, "_awaiting_backward": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._move_into(ParameterStore([parameter for _, parameter in self.named_parameters()], self.dtype))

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
        if shapes and list(shapes) != self.input_shapes:
            raise ShapeError(f"it was built for {self.input_shape}.")
        if len(self._outputs) > 1:
            raise ShapeError("a network with several outputs cannot be a layer of another.")
        return self.output_shapes[0]

    def expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        return self._expanded_outputs(inputs)[0]

    def trace(self, plan: Plan, *inputs: Any) -> tuple[Tensor, Backward]:
        raise StateError("A network is expanded into its layers before it is traced.")

    def _expanded_outputs(self, inputs: Sequence[Node]) -> list[Node]:
        new = dict(zip(self._inputs, inputs, strict=True))
        for node in self._nodes:
            if node.layer:
                new[node] = node.layer.expand(tuple(new[source] for source in node.inputs), node.shape)
        return [new[node] for node in self._outputs]

    # Plans

    def final_nodes(self) -> list[Node]:
        """What computes each output, with shorthands, nested networks and changes of shape looked through."""
        return [assembly.before_reshaping(node) for node in self._expanded_outputs(self._inputs)]

    def begin_trace(
        self, capacity: int, *, training: bool, with_backward: bool, before_final: Sequence[bool] = ()
    ) -> Trace:
        """`before_final` says, for each output, whether to stop short of its last layer."""
        outputs = self._expanded_outputs(self._inputs)
        for index in np.flatnonzero(before_final):
            outputs[index] = assembly.without_final(outputs[index])
        return Trace(self.store, self._inputs, outputs, capacity, training=training, with_backward=with_backward)

    def plan_key(self) -> Hashable:
        """Changes whenever earlier plans for this network stop being right."""
        return self.store, self.store.freezes, get_threads()

    @functools.cached_property
    def prediction_batch(self) -> int:
        widest = max(math.prod(node.shape) for node in in_order(self._expanded_outputs(self._inputs)))
        return min(_PREDICTION_BATCH, capacity_for(max(1, _PREDICTION_VALUES // widest)))

    def check_inputs(self, x: Any, name: str = "x", *, finite: bool = True) -> list[np.ndarray]:
        members = arrays.one_for_each(name, x, len(self._inputs), "inputs")
        named = []
        for (label, member), shape, limit in zip(members, self.input_shapes, self.index_limits, strict=True):
            array = arrays.as_batch(label, member, shape)
            if limit is not None:
                arrays.require_indices(label, array, limit, "embedding indices")
            elif finite:
                arrays.require_finite(label, array, self.dtype)
            named.append((label, array))
        arrays.require_same_length(named)
        return [array for _, array in named]

    # Running

    def predict(self, x: Any, *, batch_size: int | None = None) -> Any:
        """The last layer's output for each sample. Several threads may call it at once."""
        inputs = self.check_inputs(x)
        count = len(inputs[0])
        batch = min(count, self.prediction_batch if batch_size is None else checks.integer("batch_size", batch_size))
        capacity = capacity_for(batch)
        key = (self.plan_key(), capacity)
        plan = self._predictions.take(
            key, lambda: Prediction(self.begin_trace(capacity, training=False, with_backward=False), self.input_shapes)
        )
        results = [np.empty((count, *shape), self.dtype) for shape in self.output_shapes]
        for start in range(0, count, batch):
            for result, output in zip(results, plan.run([each[start : start + batch] for each in inputs]), strict=True):
                result[start : start + batch] = output
        self._predictions.give_back(key, plan)
        return one_or_list(results)

    def predict_proba(self, x: Any, *, batch_size: int | None = None) -> Any:
        """Probabilities in the shape of `predict`'s result.

        An output of Softmax or Sigmoid is one already. Others get a sigmoid if they are a single value or were trained
        with binary cross-entropy, and otherwise a softmax.
        """
        outputs = self.predict(x, batch_size=batch_size)
        results = []
        for y, final, link in zip(
            outputs if len(self.links) > 1 else [outputs], self.final_nodes(), self.links, strict=True
        ):
            if isinstance(final.layer, Softmax | Sigmoid):
                results.append(y)
            elif link == "sigmoid" or y.shape[-1] == 1:
                results.append(np.exp(-np.logaddexp(0, -y)))
            else:
                exponentials = np.exp(y - y.max(-1, keepdims=True))
                results.append(exponentials / exponentials.sum(-1, keepdims=True))
        return one_or_list(results)

    def forward(self, x: Any, training: bool = False) -> Any:
        """The output for one batch, keeping what `backward` needs. NaN is passed on, not refused."""
        inputs, training = self.check_inputs(x, finite=False), checks.flag("training", training)
        self._release_round_trip()
        capacity = capacity_for(len(inputs[0]))
        key = (self.plan_key(), capacity, training)
        plan = self._round_trips.take(
            key, lambda: RoundTrip(self.begin_trace(capacity, training=training, with_backward=True), self.input_shapes)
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
        members = arrays.one_for_each("dout", dout, len(self._outputs), "outputs")
        gradients = [arrays.as_batch(*member, shape) for member, shape in zip(members, self.output_shapes, strict=True)]
        for (label, _), gradient in zip(members, gradients, strict=True):
            if len(gradient) != plan.batch:
                raise ShapeError(f"{label} must have {plan.batch} samples, as forward had, got {len(gradient)}.")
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

    # Weights

    def flat(self, buffer: np.ndarray) -> np.ndarray:
        """This network's stretch of one of the store's buffers. A nested network shares its parent's store."""
        parameters = [parameter for _, parameter in self.named_parameters()]
        return buffer[parameters[0].offset : parameters[-1].offset + parameters[-1].size] if parameters else buffer[:0]

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all parameters and statistics, with PyTorch's keys and layouts."""
        return state.copies_of(dict(self.named_parameters()), "value")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> state.SkippedKeys:
        """Take over arrays or PyTorch tensors. With `strict=False`, missing and unknown keys are skipped."""
        skipped = state.assign(dict(self.named_parameters()), "value", state_dict, strict)
        self.store.version += 1
        if any(type(value).__module__.startswith("torch") for value in state_dict.values()):
            self._warn_of_flatten_order()
        return skipped

    def _warn_of_flatten_order(self) -> None:
        for node in in_order(self._expanded_outputs(self._inputs)):
            if isinstance(node.layer, Flatten) and not node.layer.channels_first:
                shape = node.inputs[0].shape
                if min(positions_in(shape), shape[-1]) > 1:
                    message = f"PyTorch flattens channels first, and layer {node.layer.name!r} does not. "
                    warnings.warn(message + "For its weights, use Flatten(channels_first=True).", stacklevel=3)

    def _learned(self) -> dict[str, Parameter]:
        return {key: parameter for key, parameter in self.named_parameters() if parameter.learned}

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the latest gradients, keyed and laid out like the state dict. Those of frozen layers are zero."""
        return state.copies_of(self._learned(), "gradient")

    def set_gradients(self, gradients: Mapping[str, Any]) -> None:
        state.assign(self._learned(), "gradient", gradients, strict=True)
        self.store.has_gradients = True

    def description(self) -> dict[str, Any]:
        """Everything but the weights, as JSON can hold it."""
        frozen = [key for key, parameter in self.named_parameters() if parameter.frozen]
        return {"architecture": to_spec(self), "links": self.links, "frozen": frozen}

    def save(self, path: PathLike) -> None:
        """Write the architecture and the weights to one safetensors file, which `jitnet.load` reads."""
        write_archive(path, self.state_dict(), self.description())
