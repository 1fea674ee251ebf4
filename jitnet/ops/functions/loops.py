"""Loops. The step function runs once, on nodes for the loop's variables, and its calls stay in the user's graph.

So files, names and summaries treat a step's layers as any others. A network cuts the body out when it expands them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError, JitnetError, ShapeError
from jitnet.ir.nodes import DType, Node, in_order, made_from_now_on
from jitnet.ir.primitive import Cast, stored_as
from jitnet.ir.sizes import describe, follows_batch, is_per_sample
from jitnet.ops.calls import Operand, Operands, as_node, operation, users_line
from jitnet.primitives.arrangement import Broadcast, with_ones
from jitnet.primitives.loops.body import Kind, Span, result_of
from jitnet.primitives.loops.building import EachStep, Variable, build_loop

_NOISE = ("dropout", "random_normal_like", "random_uniform_like")


def _leaves(tree: Any) -> list[Any]:
    """The members of nested tuples, lists and dicts, other than None."""
    if isinstance(tree, Mapping):
        return [leaf for key in sorted(tree, key=repr) for leaf in _leaves(tree[key])]
    if isinstance(tree, tuple | list):
        return [leaf for member in tree for leaf in _leaves(member)]
    return [] if tree is None else [tree]


def _like(tree: Any, leaves: Any) -> Any:
    """The same nesting, filled from an iterator."""
    if isinstance(tree, Mapping):
        return {key: _like(tree[key], leaves) for key in sorted(tree, key=repr)}
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))([_like(member, leaves) for member in tree])
    return None if tree is None else next(leaves)


def _structure(tree: Any) -> str:
    """As text, with _ for each member. A list is as good as a tuple."""
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{key!r}: {_structure(tree[key])}" for key in sorted(tree, key=repr)) + "}"
    if isinstance(tree, tuple | list):
        return f"({', '.join(map(_structure, tree))})"
    return "None" if tree is None else "_"


def scan(
    step: Callable[[Any, Any], Any], init: Any, xs: Any = None, *, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """The last state and the stacked ys of `state, y = step(state, x)`, for each x along axis 1 of `xs`.

    The state, x and y may each be a node, a tuple of them, or None. A padded sample's state stops at its own length.

    Args:
        init: The first state. An array or a parameter without a batch axis serves every sample.
        length: The number of steps, if there are no `xs`.
        reverse: Go from the last step to the first. The ys keep the order of the xs.
    """
    trace = _Trace("ops.scan", init, xs)
    if length is None and not trace.slices:
        raise trace.error(ArgumentError, "it needs xs, or the number of steps as length.")
    length = None if length is None else checks.integer("length", length)
    steps = list(dict.fromkeys([*(x.inputs[0].dims[1] for x in trace.slices), *([length] if length else [])]))
    if len(steps) > 1:
        raise trace.error(ShapeError, f"its xs and length disagree on the number of steps: {describe(tuple(steps))}.")
    returned = step(_like(init, iter(trace.states)), _like(xs, iter(trace.slices)))
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise trace.error(ArgumentTypeError, f"the step must return (state, y), got {returned!r}. y may be None.")
    outputs = list(map(trace.for_each_sample, _leaves(returned[1])))
    for y in outputs:
        if not is_per_sample(y.dims):
            raise trace.error(ShapeError, f"y must have the batch as its first axis, got {describe(y.dims)}.")
    loop = trace.close(returned[0], outputs, length=length, reverse=checks.flag("reverse", reverse))
    stacked = (_loop_steps(loop, index) for index in range(len(outputs)))
    return trace.last_state(loop), _like(returned[1], stacked)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int) -> Any:
    """The state after `while condition(state): state = body(state)`, which each sample runs by itself.

    A sample also stops after `max_steps`; the condition is then still true of its result. The state is as in `scan`.
    """
    trace, max_steps = _Trace("ops.while_loop", init, None), checks.integer("max_steps", max_steps)
    state = _like(init, iter(trace.states))
    goes_on = condition(state)
    if not (isinstance(goes_on, Node) and goes_on.has_batch and set(goes_on.shape) <= {1}):
        raise trace.error(ShapeError, f"the condition must give one truth value for each sample, got {goes_on!r}.")
    return trace.last_state(trace.close(body(state), [goes_on], length=max_steps, has_condition=True))


class _Trace:
    """A loop's variables, from before its step function runs until after."""

    def __init__(self, name: str, init: Any, xs: Any) -> None:
        self._where, self._init = f"{name}{users_line()}", init
        try:
            firsts, sequences = (list(map(as_node, _leaves(tree))) for tree in (init, xs))
        except JitnetError as error:
            raise self.error(type(error), str(error)) from None
        batched = [x for x in (*sequences, *firsts) if x.has_batch]
        if not batched:
            raise self.error(ShapeError, "init or xs must have the batch. Make a first state with ops.zeros_like.")
        for x in (*firsts, *sequences):
            if any(map(follows_batch, x.dims[x.has_batch :])):
                raise self.error(ShapeError, f"only axis 0 may be the batch, got {describe(x.dims)}.")
        for x in sequences:
            if len(x.dims) < 2 or not (x.has_batch or x.dims[0] == 1):
                raise self.error(
                    ShapeError, f"xs must be (batch, steps, ...), or (1, steps, ...) if shared, got {describe(x.dims)}."
                )
        self._batched = batched[0]
        self.states = [_loop_state(self.for_each_sample(x)) for x in firsts]
        self.slices = [_loop_slice(x if x.has_batch else self.for_each_sample(x[0])) for x in sequences]
        self._is_own = made_from_now_on()

    def for_each_sample(self, value: Any) -> Node:
        node = as_node(value)
        return node if any(map(follows_batch, node.dims)) else _for_each_sample(node, self._batched)

    def error(self, kind: type[Exception], message: str) -> Exception:
        return kind(f"{self._where}: {message}")

    def close(self, state: Any, outputs: Sequence[Node], **options: Any) -> Node:
        if (self.states or _leaves(state)) and _structure(state) != _structure(self._init):
            raise self.error(ShapeError, f"init is {_structure(self._init)}, but the new state is {_structure(state)}.")
        updates = list(map(self.for_each_sample, _leaves(state)))
        for index, (old, new) in enumerate(zip(self.states, updates, strict=True)):
            which = f"part {index} of the state" if len(updates) > 1 else "the state"
            if old.dims != new.dims:
                raise self.error(ShapeError, f"{which} goes from {describe(old.dims)} to {describe(new.dims)}.")
            if new.dtype > old.dtype:
                raise self.error(
                    ArgumentTypeError,
                    f"{which} starts as {old.dtype.name.lower()}, which cannot hold what the step gives. Start it as "
                    "a float, such as 0.0, or convert it with ops.astype.",
                )
        variables = [*self.states, *self.slices]
        variables += self._mark_own_calls([*updates, *outputs], variables)
        return _loop([*variables, *updates, *outputs], len(variables), len(updates), **options)

    def _mark_own_calls(self, roots: Sequence[Node], variables: Sequence[Node]) -> list[Node]:
        """A call that the step made on values from outside belongs to the step all the same, if it may draw noise."""
        nodes = in_order(roots, (), lambda node: node.inputs if self._is_own(node) else ())
        inside, markers = set(variables), []
        for node in nodes:
            may_draw = node.has_batch or getattr(node.op, "function", None) in _NOISE
            if self._is_own(node) and node.inputs and may_draw and inside.isdisjoint(node.inputs):
                markers.append(_loop_constant(node.inputs[0]))
                node.inputs = (markers[-1], *node.inputs[1:])
                inside.add(markers[-1])
            if not inside.isdisjoint(node.inputs):
                inside.add(node)
        return markers

    def last_state(self, loop: Node) -> Any:
        return _like(self._init, (_loop_last(loop, index) for index in range(len(self.states))))


def readable(node: Node, nodes: Sequence[Node]) -> Node:
    """A node that a network can give as an output, with the value of any of the nodes of a user's graph."""
    loops = [each for each in nodes if getattr(each.op, "function", None) == "loop"]
    if node in loops:
        raise ArgumentError("A loop has no value of its own. Read its results, or the values within it.")
    fixing = (each for each in nodes if getattr(each.op, "function", None) == "hold_fixed" and each.inputs[0] is node)
    node = next(fixing, node)
    result = node if node.has_batch else _for_each_sample(node, nodes[0])
    for loop in loops:  # inner ones come first
        options = dict(loop.op.options)
        variables, states = list(loop.inputs[: options["variables"]]), options["states"]
        if set(variables).isdisjoint(in_order([result], {loop})):
            continue
        updates = list(loop.inputs[len(variables) :][:states])
        if options.get("has_condition"):  # as a further part of the state
            zeros = np.zeros(result.shape, {DType.FLOAT: float, DType.BOOL: bool}.get(result.dtype, int))
            variables.insert(states, _loop_state(_for_each_sample(zeros, variables[0].inputs[0])))
            options |= {"variables": len(variables), "states": states + 1}
            result = _loop_last(_loop([*variables, *updates, result, loop.inputs[-1]], **options), states)
        else:
            result = _loop_steps(_loop([*variables, *updates, result], **options), 0)
    return result


@operation()
def _for_each_sample(x: Operand, batched: Operand) -> Node:
    return Broadcast()(with_ones(x, 0), Span(x.dims)(batched))


@operation()
def _loop_state(first: Operand) -> Node:
    return Variable()(Cast(DType.INT64)(first) if first.dtype is DType.SMALL_INT else first)  # a count may grow large


@operation()
def _loop_slice(sequence: Operand) -> Node:
    return Variable(is_slice=True)(sequence)


@operation()
def _loop_constant(x: Operand) -> Node:
    return EachStep()(x)


def _loop_shape(*operands: Node, states: int, length: int | None = None, **_: Any) -> Node:
    return Span((length or operands[states].inputs[0].dims[1],))(operands[0])


@operation(until_built=_loop_shape)
def _loop(
    operands: Operands, variables: int, states: int, length: int | None = None, reverse: bool = False,
    has_condition: bool = False,
) -> Node:  # fmt: skip
    """The operands are that many variables, with the states first; the new states; and the ys or the condition."""
    given, updates, outputs = operands[:variables], operands[variables:][:states], operands[variables + states :]
    if not all(isinstance(x.op, Variable) for x in given):
        raise ArgumentError("its first operands must be its variables.")
    updates = [stored_as(new, old.dtype) for old, new in zip(given, updates, strict=False)]
    if has_condition:
        return build_loop(given, updates, [], length=length, condition=outputs[0])
    return build_loop(given, updates, outputs, length=length, reverse=reverse)


def _shape_of_last(loop: Node, index: int) -> Node:
    return loop.inputs[index]


@operation(until_built=_shape_of_last)
def _loop_last(loop: Operand, index: int) -> Node:
    return result_of(loop, Kind.LAST, loop.op.body.states[index])


def _shape_of_steps(loop: Node, index: int) -> Node:
    y = loop.inputs[loop.op.options["variables"] + loop.op.options["states"] + index]
    return Node(None, (), (*loop.dims, *y.dims[1:]), y.dtype)


@operation(until_built=_shape_of_steps)
def _loop_steps(loop: Operand, index: int) -> Node:
    return result_of(loop, Kind.STEPS, loop.op.body.outputs[index])
