"""A scalar formula as a graph. It is run on stand-ins once for each way through its branches."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jitnet.core.errors import ArgumentTypeError, JitnetError
from jitnet.core.rebinding import rebound
from jitnet.formulas import math as own_math
from jitnet.ir.nodes import Node
from jitnet.ir.operators import FUNCTIONS, Operators
from jitnet.primitives.sources import Constant

_MOST_CONDITIONS = 10  # on one way through; a loop that a value ends would never stop


class _Undecided(BaseException):
    def __init__(self, condition: Node) -> None:
        self.condition = condition


class _Number:
    """Unlike a node, it compares with == and answers `if`, from a list of decisions."""

    def __init__(self, node: Node, decisions: Iterator[bool]) -> None:
        self.node, self.decisions = node, decisions

    def __bool__(self) -> bool:
        if (decision := next(self.decisions, None)) is None:
            raise _Undecided(self.node)
        return decision

    def __array_ufunc__(self, function: Any, method: str, *operands: Any) -> Any:
        return _on_numbers(function)(*operands)


def _on_numbers(on_nodes: Callable[..., Any], plain: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def function(*given: Any) -> Any:
        numbers = [each for each in given if isinstance(each, _Number)]
        if not numbers:
            return (plain or on_nodes)(*given)
        return _Number(on_nodes(*(getattr(each, "node", each) for each in given)), numbers[0].decisions)

    return function


for _name, _method in vars(Operators).items():
    if _name.startswith("__") and callable(_method) and "array" not in _name:
        setattr(_Number, _name, _on_numbers(_method))
for _name, _function in (("__eq__", "equal"), ("__ne__", "not_equal")):
    setattr(_Number, _name, _on_numbers(lambda a, b, name=_function: FUNCTIONS[name](a, b)))


@functools.cache
def _in_ops(function: Any) -> Any:
    exact = own_math.EXACT.get(function, function)
    name = exact.__name__
    if name in FUNCTIONS and exact in (getattr(own_math, name, None), getattr(math, name, None)):
        return _on_numbers(FUNCTIONS[name], function)
    return rebound(function, _in_ops) if hasattr(function, "__code__") else function


def traced(function: Callable[..., Any], *arguments: Node | float) -> Node:
    """The formula's result for these arguments, in primitives. Each branch becomes a `where`."""

    def following(decisions: Sequence[bool]) -> Node:
        if len(decisions) > _MOST_CONDITIONS:
            raise ArgumentTypeError(f"it has more than {_MOST_CONDITIONS} conditions in a row")
        left = iter(decisions)
        try:
            result = _in_ops(function)(*(_Number(x, left) if isinstance(x, Node) else x for x in arguments))
            return result.node if isinstance(result, _Number) else Constant(float(result))()
        except _Undecided as undecided:
            condition = undecided.condition
        return FUNCTIONS["where"](condition, following([*decisions, True]), following([*decisions, False]))

    try:
        return following([])
    except (JitnetError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(
            f"The formula {function.__name__} cannot be written in jn.ops: {str(error).rstrip('.')}. Use only "
            "arithmetic, conditions and jn.math. For training alone, it is enough to give its derivative."
        ) from error
