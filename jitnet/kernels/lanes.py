"""A scalar formula on all the lanes of a vector, as LLVM IR.

The formula's own Python code runs on stand-ins, once for each way through its branches, and each branch becomes a
`select`. That takes milliseconds, where Numba would take a large part of a second for each generated kernel.
"""

import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jitnet.core.rebinding import rebound
from jitnet.formulas import math as own_math
from jitnet.formulas.math import EXACT
from jitnet.kernels import emit
from jitnet.kernels.emit import I32

_TYPES: dict[Any, ir.Type] = {np.float32: ir.FloatType(), np.float64: ir.DoubleType(), np.int32: I32}
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
_ON_BITS = {"and": "and_", "or": "or_", "lshift": "shl", "rshift": "ashr"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class _Undecided(BaseException):
    def __init__(self, condition: "Lanes") -> None:
        self.condition = condition


class Lanes:
    """A vector in the block that a `Writer` is writing. It has Python's operators, and a number takes its type."""

    __hash__ = object.__hash__

    def __init__(self, writer: "Writer", value: ir.Value) -> None:
        self.writer, self.value, self.is_float = writer, value, not isinstance(value.type.element, ir.IntType)

    def __bool__(self) -> bool:
        if (decision := next(self.writer.decisions, None)) is None:
            raise _Undecided(self)
        return decision

    def __neg__(self) -> "Lanes":
        return self.writer.instruction("fneg", self)

    def __abs__(self) -> "Lanes":
        return self.writer.intrinsic("fabs", self)

    def view(self, kind: Any) -> "Lanes":
        return self.writer.instruction("bitcast", self, self.writer.vector(_TYPES[kind.kind]))


def _operator(name: str, is_reflected: bool) -> Callable[[Lanes, Any], Lanes]:
    def apply(own: Lanes, other: Any) -> Lanes:
        writer = own.writer
        pair = (own, writer.lanes(other, own.value.type))[:: -1 if is_reflected else 1]
        if name in _COMPARISONS:  # as in Python, only != is true of NaN
            return writer.instruction("fcmp_unordered" if name == "ne" else "fcmp_ordered", _COMPARISONS[name], *pair)
        if own.is_float:
            return writer.instruction(_ARITHMETIC[name], *pair, "", ("contract",))
        return writer.instruction(_ON_BITS.get(name, name), *pair)

    return apply


for _name in (*_ARITHMETIC, *_ON_BITS, *_COMPARISONS):
    setattr(Lanes, f"__{_name}__", _operator(_name, is_reflected=False))
for _name in _ARITHMETIC:
    setattr(Lanes, f"__r{_name}__", _operator(_name, is_reflected=True))


class _Conversion:
    """Stands in for one of NumPy's scalar types."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __call__(self, x: Lanes) -> Lanes:
        wanted = x.writer.vector(_TYPES[self.kind])
        name = "sitofp" if not x.is_float else "fpext" if self.kind is np.float64 else "fptrunc"
        return x if x.value.type == wanted else x.writer.instruction(name, x, wanted)


_NUMPY = types.SimpleNamespace(
    **{kind.__name__: _Conversion(kind) for kind in _TYPES}, rint=lambda x: x.writer.intrinsic("rint", x)
)


@functools.cache
def _on_lanes(function: Any) -> Callable[..., Any]:
    """The formula, for arguments that are vectors or numbers."""
    if function in (math.sqrt, own_math.sqrt):
        return lambda x: x.writer.intrinsic("sqrt", x) if isinstance(x, Lanes) else math.sqrt(x)
    approximation = getattr(function, "__wrapped__", None)  # for float32; float64 has the system's function
    body = rebound(approximation or function, _on_lanes, lambda value: _NUMPY if value is np else value)

    def traced(*arguments: Any) -> Any:
        first = next((each for each in arguments if isinstance(each, Lanes)), None)
        if first is None:
            return function(*arguments)
        if approximation and first.value.type.element == ir.DoubleType():
            return first.writer.lane_by_lane(EXACT[function].__name__, first)
        return first.writer.with_selects(lambda: body(*arguments), first.value.type)

    return traced


class Writer:
    """Writes straight-line code on vectors of `count` lanes. Equal instructions are written once."""

    def __init__(self, builder: ir.IRBuilder, element: ir.Type, count: int) -> None:
        self._builder, self._count, self.floats = builder, count, ir.VectorType(element, count)
        self._written: dict[Any, Lanes] = {}
        self.decisions: Iterator[bool] = iter(())

    def vector(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self._count)

    def apply(self, formula: Callable[..., Any], *arguments: Any) -> Lanes:
        return self.lanes(_on_lanes(formula)(*arguments), self.floats)

    def lanes(self, value: Any, kind: ir.VectorType) -> Lanes:
        if isinstance(value, Lanes):
            return value
        number = int(value) if isinstance(kind.element, ir.IntType) else float(value)
        return self._once((repr(number), kind), lambda: ir.Constant(kind, [number] * kind.count))

    def _once(self, key: Any, write: Callable[[], ir.Value]) -> Lanes:
        if key not in self._written:
            self._written[key] = Lanes(self, write())
        return self._written[key]

    def instruction(self, name: str, *given: Any) -> Lanes:
        key = (name, *(id(each) if isinstance(each, Lanes) else each for each in given))
        values = [each.value if isinstance(each, Lanes) else each for each in given]
        return self._once(key, lambda: getattr(self._builder, name)(*values))

    def intrinsic(self, name: str, x: Lanes) -> Lanes:
        symbol = f"llvm.{name}.{emit.type_suffix(x.value.type)}"
        return self._once((name, id(x)), lambda: emit.call_intrinsic(self._builder, symbol, x.value.type, x.value))

    def lane_by_lane(self, name: str, x: Lanes) -> Lanes:
        return self._once((name, id(x)), lambda: emit.call_for_each_lane(self._builder, name, x.value))

    def with_selects(self, run: Callable[[], Any], kind: ir.VectorType, decisions: Sequence[bool] = ()) -> Any:
        """The result of `run`, whichever way each lane goes at its conditions. It has this type if it is a number."""
        outer, self.decisions = self.decisions, iter(decisions)
        try:
            return run()
        except _Undecided as undecided:
            condition = undecided.condition
        finally:
            self.decisions = outer
        sides = [self.lanes(self.with_selects(run, kind, [*decisions, way]), kind) for way in (True, False)]
        return sides[0] if sides[0] is sides[1] else self.instruction("select", condition, *sides)
