"""The CPU's functions as the GPU's: scalar formulas, the user's too, and portable kernels with their helpers."""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet.core.precision import narrowed
from jitnet.core.rebinding import rebound
from jitnet.cuda.portable import STAND_INS
from jitnet.cuda.runtime import IS_SIMULATED, helper
from jitnet.formulas import math as own_math

# The GPU's library has these in both precisions, so the polynomials that vectorise on a CPU are not needed. In the
# simulator, Python's would raise where the GPU's give infinity or NaN.
_LIBRARY = {own: own if IS_SIMULATED else exact for own, exact in own_math.EXACT.items()}


def _with_all_constants_listed(code: types.CodeType) -> types.CodeType:
    """From Python 3.14 on, a small integer is part of its instruction, and so is missing from `co_consts`."""
    instructions, constants = bytearray(code.co_code), list(code.co_consts)
    positions: dict[int, int] = {}
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_SMALL_INT":
            if each.argval not in positions:
                positions[each.argval] = len(constants)
                constants.append(each.argval)
            if positions[each.argval] < 256:  # or it needs a longer instruction; the number then stays wide
                instructions[each.offset : each.offset + 2] = dis.opmap["LOAD_CONST"], positions[each.argval]
    return code.replace(co_code=bytes(instructions), co_consts=tuple(constants))


@functools.cache
def on_gpu(function: Any, dtype: np.dtype) -> Callable[..., Any]:
    return _LIBRARY[function] if function in _LIBRARY else helper(translated(function, dtype))


def translated(function: Any, dtype: np.dtype) -> Callable[..., Any]:
    """A copy that calls the GPU's versions of other functions. A formula's constants get the given precision."""
    narrows = dtype == np.float32 and not function.__module__.startswith(("jitnet.kernels.", "jitnet.formulas.random"))

    def replacement(other: Any) -> Any:
        return STAND_INS.get(other) or (on_gpu(other, dtype) if isinstance(other, types.FunctionType) else other)

    def constant(value: Any) -> Any:
        if callable(value) and value in STAND_INS:
            return STAND_INS[value]
        narrow = narrowed(value) if narrows else None
        return value if narrow is None else narrow

    return rebound(function, replacement, constant, _with_all_constants_listed(function.__code__))
