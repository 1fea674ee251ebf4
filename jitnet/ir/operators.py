"""Python's operators and NumPy's functions on nodes, which lead to the functions of `jn.ops`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from jitnet.core.errors import ArgumentTypeError
from jitnet.core.scopes import setting

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # filled by `ops.calls`, by their own names and NumPy's
IS_EXPANDING = ContextVar("is_expanding", default=False)


def expanding() -> AbstractContextManager[None]:
    """Within the block, operators and the functions of `jn.ops` give primitives, not one node for each call."""
    return setting(IS_EXPANDING, True)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return FUNCTIONS[name](*(operands[::-1] if reflected else operands))

    return apply


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


def _counterpart(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise ArgumentTypeError(f"np.{name} cannot take a node, since jn.ops has no such function.")
    return FUNCTIONS[name]


class Operators:
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __getitem__ = _operator("subscript")
    __iter__: Any = None  # or Python would index it along the batch for ever

    def __pos__(self) -> Any:
        return self

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if options:
            raise ArgumentTypeError(f"np.{function.__name__} cannot take {', '.join(options)} with a node.")
        return _counterpart(function.__name__ if method == "__call__" else f"{function.__name__}.{method}")(*operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return _counterpart(function.__name__)(*operands, **options)

    @property
    def T(self) -> Any:
        """With its axes reversed, the batch too."""
        return FUNCTIONS["transpose"](self)

    def sum(self, axis: Any = None, keepdims: bool = False) -> Any:
        return FUNCTIONS["sum"](self, axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Any:
        return FUNCTIONS["mean"](self, axis, keepdims)

    def reshape(self, *shape: Any) -> Any:
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)
