"""A torch.fx graph as a jitnet graph.

jitnet's values are always channels last. Each remembers whether PyTorch's has its channels first instead, so that most
transposes cost nothing.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from jitnet.core.checks import Shape
from jitnet.core.errors import ConversionError, JitnetError
from jitnet.interop.torch_modules import MODULES, module_for, require_option
from jitnet.layers.base import Layer, create_layer
from jitnet.ops.nodes import Input, Node

_BATCH, _ZEROS = "the batch size", "zeros"
_UNCHANGING = ("contiguous", "clone", "float", "double", "to")
_ELEMENTWISE = {"abs": "abs", "atan": "arctan"}


@dataclass(frozen=True)
class Value:
    node: Node
    channels_first: bool

    @property
    def shape(self) -> Shape:
        """Of one sample, as PyTorch has it."""
        return (self.node.shape[-1], *self.node.shape[:-1]) if self.channels_first else self.node.shape


@dataclass(frozen=True)
class _Half:
    """One direction's last state, which exists only side by side with the other's."""

    both: Value
    is_reverse: bool


class Translation:
    """For one guess at the inputs' layout. `moves` counts the places where values had to be rearranged."""

    def __init__(self, traced: fx.GraphModule, shapes: list[Shape], channels_first: bool) -> None:
        self._traced, self.inputs = traced, [Input(shape) for shape in shapes]
        self.given = [Value(node, channels_first and len(node.shape) > 1) for node in self.inputs]
        self.weights: dict[str, Any] = {}  # PyTorch's tensors, by jitnet's keys
        self.results: list[Value] = []
        self.moves = self.steps_done = self._layers_made = 0
        self._shared: dict[str, Layer] = {}

    def run(self) -> None:
        values, given = dict[fx.Node, Any](), iter(self.given)
        for node in self._traced.graph.nodes:
            self._node = node
            arguments, named = (fx.node.map_arg(each, values.__getitem__) for each in (node.args, node.kwargs))
            try:
                if node.op == "placeholder":
                    values[node] = next(given, None) or self._default(arguments)
                elif node.op == "output":
                    self.results = [
                        self._value(each)
                        for each in (arguments[0] if isinstance(arguments[0], tuple | list) else arguments)
                    ]
                elif node.op == "call_module":
                    values[node] = self._module(
                        self._traced.get_submodule(node.target), node.target, *arguments, **named
                    )
                elif node.op == "get_attr":
                    raise ConversionError("it is a tensor that is used outside any module")
                else:
                    values[node] = self._function(self._name().strip("_"), *arguments, **named)
            except (JitnetError, TypeError) as error:
                raise ConversionError(
                    f"Cannot convert {self._describe()}: {error}" + "." * (str(error)[-1] not in ".?")
                ) from None
            self.steps_done += 1

    def _default(self, arguments: tuple[Any, ...]) -> Any:
        if not arguments:
            raise ConversionError("input_shape has no shape for it. Pass a list with one for each input")
        return arguments[0]

    def _name(self) -> str:
        return str(getattr(self._node.target, "__name__", self._node.target))

    def _describe(self) -> str:
        if self._node.op == "call_module":
            return f"{type(self._traced.get_submodule(self._node.target)).__name__} (the module {self._node.target!r})"
        inside = list(self._node.meta.get("nn_module_stack", {}))
        return self._name() + (f" (in the module {inside[-1]!r})" if inside else "")

    def _value(self, given: Any) -> Value:
        if not isinstance(given, Value):
            raise ConversionError("jitnet has no way to use this operand as a tensor")
        return given

    def _new_name(self) -> str:
        self._layers_made += 1
        return f"{self._node.name}:{self._layers_made}"

    def _apply(self, kind: str, nodes: Any, /, **options: Any) -> Node:
        return create_layer(kind, **options, name=self._new_name())(nodes)

    def _laid_out(self, given: Any, channels_first: bool | None) -> Value:
        """The same PyTorch tensor, with its channels taken to be on its first or its last axis."""
        x = self._value(given)
        if channels_first in (None, x.channels_first) or len(x.shape) == 1:
            return x
        self.moves += 1
        if not channels_first:
            return Value(self._apply("reshape", self._flat(x), shape=x.shape), False)
        rows = self._apply("reshape", x.node, shape=(x.shape[0], -1))
        return Value(self._apply("reshape", self._flat(Value(rows, True)), shape=(*x.shape[1:], x.shape[0])), True)

    def _flat(self, x: Value) -> Node:
        return self._apply("flatten", x.node, channels_first=x.channels_first and 1 < x.shape[0] < math.prod(x.shape))

    def _reshaped(self, x: Value, sizes: tuple[Any, ...]) -> Value:
        first, *shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        if first not in (_BATCH, -1):
            raise ConversionError("its first size must be the batch's or -1")
        flat = self._flat(x)
        return Value(flat if shape in ([-1], list(flat.shape)) else self._apply("reshape", flat, shape=shape), False)

    def _axis(self, x: Value, dim: int) -> int:
        """From 1 for the first axis of a sample."""
        if dim % (len(x.shape) + 1) == 0:
            raise ConversionError("it acts across the batch")
        return dim % (len(x.shape) + 1)

    def _module(self, module: Any, path: str, given: Any, *others: Any, **named: Any) -> Any:
        x, kind = self._value(given), type(module).__name__
        if isinstance(module, nn.RNNBase):
            return self._recurrent(module, path, x, *others, **named)
        if isinstance(module, nn.Flatten):
            return self._function("flatten", x, module.start_dim, module.end_dim)
        if isinstance(module, nn.Unflatten):
            axis = self._axis(x, module.dim)
            return self._reshaped(x, (-1, *x.shape[: axis - 1], *module.unflattened_size, *x.shape[axis:]))
        if isinstance(module, nn.Softmax | nn.LogSoftmax):
            axis = self._axis(x, 1 if module.dim is None else module.dim)
            if axis not in (1, len(x.shape)):
                raise ConversionError("it is over a middle axis")
            x = self._laid_out(x, axis == 1)
            return Value(self._apply(kind, x.node), x.channels_first)
        if kind.startswith("AdaptiveAvgPool"):
            require_option(module, "output_size", 1)
            mean = self._apply("global_avg_pool", self._laid_out(x, True).node)
            return Value(self._apply("reshape", mean, shape=(*[1] * (len(x.shape) - 1), -1)), True)
        if kind.startswith("MaxUnpool"):
            return Value(self._apply(kind, self._laid_out(x, True).node, pool=(*others, *named.values())[0]), True)
        if type(module) not in MODULES:
            raise ConversionError("jitnet has no such layer")
        counterpart, state = MODULES[type(module)](module), module.state_dict(keep_vars=True)
        x = self._laid_out(x, counterpart.channels_first)
        name = path if state else self._new_name()
        layer = self._shared.setdefault(name, counterpart.layer(name))
        y = Value(layer(x.node), x.channels_first)
        self._keep_weights(layer, state, x.node.shape)
        return (y, layer) if getattr(module, "return_indices", False) else y

    def _keep_weights(self, layer: Layer, state: dict[str, Any], shape: Shape) -> None:
        for key, parameter in layer._make_parameters(shape).items():
            if key in state and tuple(state[key].shape) != parameter.shape:
                raise ConversionError(
                    f"its {key} is {tuple(state[key].shape)}, which does not suit the input {shape}. Is input_shape "
                    "channels last?"
                )
        self.weights |= {f"{layer.name}.{key}": value for key, value in state.items()}

    def _recurrent(self, module: Any, path: str, x: Value, hx: Any = None) -> Any:
        require_option(module, "batch_first", True)
        require_option(module, "proj_size", 0)
        if hx not in (None, _ZEROS, (_ZEROS, _ZEROS)):
            raise ConversionError("jitnet's recurrent layers start from zeros")
        node, last_states = self._laid_out(x, False).node, list[Any]()
        ends = ["", "_reverse"][: 1 + module.bidirectional]
        for depth in range(module.num_layers):
            node = self._apply("dropout", node, rate=module.dropout) if depth and module.dropout else node
            state = {
                key + end: getattr(module, f"{key}_l{depth}{end}")
                for end in ends
                for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 2 + 2 * module.bias]
            }
            state |= {
                f"bias_{side}{end}": 0 * state["weight_hh"][:, 0].detach()
                for end in ends
                for side in ("ih", "hh")
                if not module.bias
            }
            outputs = []
            for returns_sequences in (True, False)[: len(ends)]:
                spec = {
                    "type": type(module).__name__,
                    "units": module.hidden_size,
                    "return_sequences": returns_sequences,
                }
                spec |= {"nonlinearity": module.nonlinearity} if isinstance(module, nn.RNN) else {}
                spec = {"type": "bidirectional", "layer": spec} if module.bidirectional else spec
                name = f"{path}.{depth}" + ".last" * (not returns_sequences)
                layer = self._shared.setdefault(name, create_layer(spec.pop("type"), **spec, name=name))
                outputs.append(layer(node))
                self._keep_weights(layer, state, node.shape)
            node = outputs[0]
            last = Value(outputs[1] if module.bidirectional else self._apply("last_step", outputs[0]), False)
            last_states += [_Half(last, False), _Half(last, True)] if module.bidirectional else [last]
        return Value(node, False), (last_states, None) if isinstance(module, nn.LSTM) else last_states

    def _function(self, name: str, /, *arguments: Any, **named: Any) -> Any:
        if name == "zeros" or (name in _UNCHANGING and arguments[0] == _ZEROS):
            return _ZEROS
        x, *rest = arguments or (named.pop("input", None) or named.pop("tensors", None),)
        if name in ("cat", "concat", "concatenate"):
            return self._concat(x, *rest, **named)
        if name in ("add", "iadd", "mul", "imul", "sub", "truediv", "div") and not named:
            return self._arithmetic(name.removeprefix("i"), x, *rest)
        if isinstance(x, tuple | list) and (name == "getitem" or (name == "squeeze" and len(x) == 1)):
            return x[rest[0] if name == "getitem" else 0]
        x = self._value(x)
        if name in _ELEMENTWISE:
            return Value(self._apply(_ELEMENTWISE[name], x.node), x.channels_first)
        if name == "dropout" and not named.get("training", all(rest[1:2])):
            return x
        if kind := module_for(name.removesuffix("_with_indices")):
            options = {key: value for key, value in named.items() if key in inspect.signature(kind).parameters}
            is_unpooling = "unpool" in name
            module = kind(*(rest[1:] if is_unpooling else rest[:1] if name == "dropout" else rest), **options)
            return self._module(module, "", x, *rest[:is_unpooling])
        return self._rearranged(name, x, *rest, **named)

    def _rearranged(self, name: str, x: Value, /, *rest: Any, **named: Any) -> Any:
        sizes = (_BATCH, *x.shape)
        given = [*rest, *named.values()]
        rank = len(x.shape)
        match name, given:
            case _, _ if name in _UNCHANGING:
                return x
            case ("size", []) | ("getattr", ["shape"]):
                return sizes
            case "getattr", ["device" | "dtype"]:
                return None
            case "size", [int(dim)]:
                return sizes[dim]
            case "flatten", [1] | [1, -1]:
                return self._reshaped(x, (_BATCH, -1))
            case "view" | "reshape", _:
                return self._reshaped(x, tuple(given))
            case "unsqueeze", [int(dim)] if dim:
                return self._reshaped(x, (*sizes[: dim % (rank + 2)], 1, *sizes[dim % (rank + 2) :]))
            case "squeeze", [] | [int()]:
                gone = [self._axis(x, given[0])] if given else range(1, rank + 1)
                kept = [size for axis, size in enumerate(sizes) if size != 1 or axis not in gone]
                return self._reshaped(x, (*kept, 1) if len(kept) == 1 else tuple(kept))
            case "transpose", [int(first), int(second)] if rank == 2 and {first % 3, second % 3} == {1, 2}:
                return Value(x.node, not x.channels_first)
            case "permute", _:
                order = list(given[0] if len(given) == 1 else given)
                for channels_first, turn in ((True, [0, *range(2, rank + 1), 1]), (False, [0, rank, *range(1, rank)])):
                    if order == turn and (rank > 2 or x.channels_first == channels_first):
                        return Value(self._laid_out(x, channels_first).node, not channels_first)
            case "getitem", [(slice(start=None, stop=None, step=None), -1, *others)] if all(
                each == slice(None) for each in others
            ):
                return Value(self._apply("last_step", self._laid_out(x, False).node), False)
            case "mean", [dims] | [dims, False]:
                axes = {self._axis(x, dim) for dim in (dims if isinstance(dims, tuple | list) else [dims])}
                if axes in (set(range(2, rank + 1)), set(range(1, rank))):
                    return Value(self._apply("global_avg_pool", self._laid_out(x, 1 not in axes).node), False)
        raise ConversionError("jitnet has no such operation" + " with these arguments" * bool(given))

    def _concat(self, parts: Any, dim: int = 0) -> Value:
        if all(isinstance(part, _Half) for part in parts) and parts == type(parts)(
            _Half(parts[0].both, way) for way in (False, True)
        ):
            return parts[0].both
        first = self._value(parts[0])
        axis = self._axis(first, dim)
        nodes = [self._laid_out(part, first.channels_first).node for part in parts]
        return Value(
            self._apply("concat", nodes, axis=(axis - 1 or -1) if first.channels_first else axis), first.channels_first
        )

    def _arithmetic(self, name: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and name in ("add", "mul"):
            return left + right if name == "add" else left * right
        if isinstance(left, int | float) and name in ("add", "mul"):
            left, right = right, left
        x = self._value(left)
        if isinstance(right, int | float):
            options = {"add": {"offset": right}, "sub": {"offset": -right}, "mul": {"scale": right}}
            return Value(self._apply("rescale", x.node, **options.get(name) or {"scale": 1 / right}), x.channels_first)
        if name not in ("add", "sub", "mul"):
            raise ConversionError("jitnet does not divide tensors")
        other = self._laid_out(right, x.channels_first).node
        other = self._apply("rescale", other, scale=-1) if name == "sub" else other
        return Value(self._apply("multiply" if name == "mul" else "add", [x.node, other]), x.channels_first)
