"""A user's call of a function of `jn.ops`, as one node.

Files and messages speak of these calls. A network expands each into primitives, which are free to change.
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numpy as np

from jitnet.core.errors import ArgumentTypeError, JitnetError, ShapeError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.ir.nodes import Node
from jitnet.ir.operators import FUNCTIONS, IS_EXPANDING, expanding
from jitnet.ir.primitive import Alias, label
from jitnet.ir.sizes import describe, follows_batch
from jitnet.primitives.sources import Constant

Operand = Annotated[Any, "a node, a jn.Parameter, a number or an array"]
Operands = Annotated[Any, "a list of operands"]
Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parents[1])
_BODIES: dict[str, Callable[..., Node]] = {}


def users_line() -> str:
    """As in " at model.py:12", for the innermost frame that is not jitnet's."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return f" at {Path(frame.f_code.co_filename).name}:{number}"
    return ""


def as_node(given: Any) -> Node:
    if isinstance(given, Node):
        return given
    if hasattr(given, "_as_node"):
        return given._as_node()
    try:
        array = np.asarray(given)
    except (ValueError, JitnetError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.size:
        raise ArgumentTypeError(f"expected a node, a jn.Parameter, a number or an array of numbers, got {given!r}.")
    return Constant(array.astype(float) if array.dtype == np.uint64 and array.max() >= 2**63 else array)()


def expansion(result: Node, inputs: Sequence[Node], origin: str) -> Node:
    """The result of a call or a layer, with its primitives labelled. It is a new node, which `ops.grad` relies on."""
    return label(Alias()(result) if result in inputs else result, inputs, origin)


class OpCall:
    """The `op` of a node that one of the functions of `jn.ops` gave."""

    def __init__(self, function: str, options: dict[str, Any], line: str) -> None:
        self.function, self.options, self.line = function, options, line

    def _expanded(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        return expansion(self.apply(inputs), inputs, f"{self!r}{self.line}")

    def apply(self, inputs: Sequence[Node]) -> Node:
        body = _BODIES[self.function]
        values, named = _arguments(body, inputs, self.options)
        with expanding(), self.explaining(inputs):
            return body(*values, **named)

    @contextlib.contextmanager
    def explaining(self, inputs: Sequence[Node]) -> Iterator[None]:
        try:
            yield
        except JitnetError as error:
            shapes = " and ".join(describe(node.dims) for node in inputs)
            raise type(error)(f"{self!r}{self.line}{f' cannot take {shapes}' if shapes else ''}: {error}") from None

    def __repr__(self) -> str:
        return f"[{self.options['key']}]" if self.function == "index" else f"ops.{self.function}"


@functools.cache
def _declared(body: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(body)


def _arguments(body: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `_sorted_out`."""
    values, left, named = list[Any](), list(inputs), dict(options)
    for each in _declared(body).parameters.values():
        if each.kind is each.VAR_POSITIONAL or each.annotation is Operands:
            values += left if each.kind is each.VAR_POSITIONAL else [left]
            left = []
        elif each.annotation is Operand and left:
            values.append(left.pop(0))
        elif left and each.name in named:
            values.append(named.pop(each.name))
    return values + left, named


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, list | tuple | np.ndarray | np.generic):
        return list(map(_plain, value)) if np.iterable(value) else value.item()
    if not isinstance(value, str | int | float | None):
        raise ArgumentTypeError(f"an option must be a number, a list of them or text, got {value!r}.")
    return value


def _sorted_out(body: Any, values: Any, named: Any) -> tuple[list[Node], dict[str, Any]]:
    """The operands, as nodes, and the options."""
    try:
        given = _declared(body).bind(*values, **named)
    except TypeError as error:
        raise ArgumentTypeError(f"{error}.") from None
    inputs, options = list[Node](), {}
    for name, value in given.arguments.items():
        declared = _declared(body).parameters[name]
        if declared.annotation is Operands or declared.kind is declared.VAR_POSITIONAL:
            if not (isinstance(value, list | tuple) and value):
                raise ArgumentTypeError(f"expected a list of nodes, got {value!r}.")
            inputs += map(as_node, value)
        elif declared.annotation is Operand:
            inputs.append(as_node(value))
        else:
            options[name] = _plain(value)
    return inputs, options


def _refuse_accidental_pairs(result: Node, inputs: Sequence[Node]) -> None:
    """NumPy makes (batch, batch) of (batch, 1) - (batch,), which is hardly ever what was meant."""
    counts = [sum(map(follows_batch, node.dims)) for node in (result, *inputs)]
    if counts[0] > max(counts[1:]) and len({len(node.dims) for node in inputs if node.dims}) > 1:
        calls = [node.op for node in inputs if isinstance(node.op, OpCall)]
        if not any(each.function in ("reshape", "expand_dims") or "None" in repr(each) for each in calls):
            raise ShapeError(
                "this would pair every sample with every other. Give both the same axes, with a[:, 0] or b[:, None]; "
                "or, if pairs are meant, with b[None, :]."
            )


def operation(
    *numpy_names: str, broadcasts: bool = False, until_built: Callable[..., Node] | None = None
) -> Callable[[Function], Function]:
    """Make a function of primitives one of `jn.ops`. Its arguments are options, unless annotated as operands.

    One that needs the parameters of layers runs only in a network. `until_built` gives a node with its sizes and type.
    """

    def decorate(body: Function) -> Function:
        @functools.wraps(body)
        def function(*values: Any, **named: Any) -> Node:
            if IS_EXPANDING.get():
                values, named = _arguments(body, *_sorted_out(body, values, named))  # type: ignore[assignment]
                return body(*values, **named)
            call = OpCall(name, {"key": "…"}, users_line())
            with call.explaining(()):
                inputs, call.options = _sorted_out(body, values, named)
            if until_built:
                with call.explaining(inputs):
                    like = until_built(*inputs, **call.options)
                    return Node(call, inputs, like.dims, like.dtype)
            result = call.apply(inputs)
            if broadcasts:
                with call.explaining(inputs):
                    _refuse_accidental_pairs(result, inputs)
            return Node(call, inputs, result.dims, result.dtype)

        name = body.__name__.removeprefix("_")
        _BODIES[name] = body
        return shorthand(*numpy_names)(cast(Function, function))

    return decorate


def shorthand(*numpy_names: str) -> Callable[[Function], Function]:
    """For a function that only calls others, and so is saved as those."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys((function.__name__.removeprefix("_"), *numpy_names), function))
        return function

    return register


def to_spec(node: Node) -> dict[str, Any]:
    if isinstance(node.op, Constant):
        return {"op": "constant", "value": node.op.value.tolist()}
    if type(node.op) is not OpCall:
        raise ArgumentTypeError(f"A network that holds {node.op!r} cannot be saved. Call it in the loss function.")
    return {"op": node.op.function, **node.op.options}


def from_spec(spec: Mapping[str, Any], inputs: Sequence[Node]) -> Node:
    options = dict(spec)
    name = options.pop("op")
    if name == "constant":
        return as_node(options.get("value"))
    if not isinstance(name, str) or name not in _BODIES:
        raise UnknownNameError(f"There is no operation named {name!r}. {suggest(name, [*_BODIES, 'constant'])}")
    values, named = _arguments(_BODIES[name], inputs, options)
    return FUNCTIONS[name](*values, **named)
