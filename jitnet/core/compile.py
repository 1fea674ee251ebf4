"""The decorators that own the compile flags: for kernels, their helpers and formulas."""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import binding
from numba.core.errors import NumbaError
from numba.extending import register_jitable

from jitnet.core import cache, native
from jitnet.core.entry import emit_entry
from jitnet.core.errors import ArgumentTypeError
from jitnet.core.precision import PrecisionKeepingCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Of the fast-math flags only fused multiply-add: the others drop NaN checks or reorder careful arithmetic.
FLAGS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
FORMULA_FLAGS: dict[str, Any] = {**FLAGS, "forceinline": True, "pipeline_class": PrecisionKeepingCompiler}

_serial_numbers = itertools.count()


def _is_built_in(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith(("jitnet.kernels.", "jitnet.formulas."))


class Kernel:
    """A function of arrays and scalars that plans call. It is compiled for each set of argument types it meets.

    Args:
        family: What made it, if its body closes over `given`, which are functions and numbers.
        is_portable: Whether a GPU can run the same body (see `kernels.portable`).
    """

    def __init__(
        self,
        body: Callable[..., None],
        family: Any = None,
        given: tuple[Any, ...] = (),
        *,
        is_parallel: bool = False,
        is_portable: bool = False,
    ) -> None:
        self.body, self.family, self.given, self.is_portable = body, family or self, given, is_portable
        self._functions, self._parallel = [body, *filter(callable, given)], is_parallel
        self.name = "_".join(re.sub(r"\W", "", each.__name__, flags=re.ASCII) for each in self._functions)
        # The disk cache knows jitnet's sources only: a user's formula in it could go stale.
        self._cached = all(map(_is_built_in, self._functions))
        self._variant = [each for each in given if not callable(each)] if self._cached else next(_serial_numbers)
        self._addresses: dict[tuple[Any, ...], int] = {}

    def address(self, argument_types: tuple[Any, ...]) -> int:
        """The address of the entry (see `core.entry`) for these Numba types."""
        if argument_types not in self._addresses:
            parts = [(part.__qualname__, cache.source_digest(part.__module__)) for part in self._functions]
            digest = hashlib.sha256(f"{parts}{self._variant}{argument_types}".encode()).hexdigest()[:16]
            symbol = f"{self.name}_{digest}"
            self._addresses[argument_types] = native.address_of(
                symbol, lambda: self._build(symbol, argument_types), cached=self._cached
            )
        return self._addresses[argument_types]

    def _build(self, symbol: str, argument_types: tuple[Any, ...]) -> binding.ModuleRef:
        # Without Numba's runtime there are no reference counts to keep, and allocating is a compile error.
        flags = {**FLAGS, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        try:
            dispatcher = numba.njit(numba.void(*argument_types), parallel=self._parallel, **flags)(self.body)
        except NumbaError as error:
            if self._cached:
                raise
            raise ArgumentTypeError(
                f"Numba cannot compile the formula {self.given[0].__name__}. A formula takes and returns numbers, "
                "and may call jn.math and functions decorated with @jn.formula. An update rule returns the new weight "
                f"and then all of its state. Numba says:\n{error}"
            ) from None
        (compiled,) = dispatcher.overloads.values()
        assert not (self._cached and compiled.library.has_dynamic_globals), "an address of this process would be cached"
        module = binding.parse_assembly(compiled.library.get_llvm_str())
        module.link_in(binding.parse_assembly(str(emit_entry(symbol, compiled))))
        return module


def kernel(body: Callable[..., None]) -> Kernel:
    """Make a kernel of a serial function. Plans run it on many threads, each with its own part of the work."""
    return Kernel(body)


def portable_kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(body, is_portable=True)


def parallel_kernel(body: Callable[..., None]) -> Kernel:
    """Make a kernel that opens a parallel region itself, with `prange`."""
    return Kernel(body, is_parallel=True)


def kernel_family(make_body: Callable[..., Any], is_portable: bool = False) -> Callable[..., Kernel]:
    """For a function that takes formulas, helpers or numbers, and returns a body that closes over them."""

    @functools.cache
    @functools.wraps(make_body)
    def family(*given: Any) -> Kernel:
        return Kernel(make_body(*given), family, given, is_portable=is_portable)

    return family


def portable_family(make_body: Callable[..., Any]) -> Callable[..., Kernel]:
    return kernel_family(make_body, is_portable=True)


def helper(function: Function) -> Function:
    """Let kernels call `function`."""
    return register_jitable(**FLAGS, _nrt=False, forceinline=True)(function)


def formula(function: Function) -> Function:
    """Let kernels and other formulas call a scalar function, in the precision of its arguments."""
    return register_jitable(**FORMULA_FLAGS)(function)
