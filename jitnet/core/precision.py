"""A Numba compiler pass that keeps float32 formulas in float32.

Numba types `0.5 * x` and `1 - x` as float64 even where x is float32, which halves the speed of a vector loop. This
pass narrows a formula's constants instead, as NumPy does, so that formulas can be written with plain numbers.
"""

import inspect
from typing import Any

import numpy as np
from numba import types
from numba.core import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.untyped_passes import ReconstructSSA


def _constant_in(function: Any, expression: Any) -> Any:
    """The value of a literal, a global, a closure variable or a module's attribute such as `math.pi`."""
    if isinstance(expression, ir.Const | ir.Global | ir.FreeVar):
        return expression.value
    if isinstance(expression, ir.Expr) and expression.op == "getattr":
        owner = _constant_in(function, guard(get_definition, function, expression.value))
        return getattr(owner, expression.attr, None) if inspect.ismodule(owner) else None
    return None


def narrowed(value: Any) -> np.generic | None:
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return np.float32(value)
    # float32 holds every int16, so Numba does not widen their product, and the number can still count a loop.
    return np.int16(value) if type(value) is int and abs(value) < 2**15 else None


@register_pass(mutates_CFG=False, analysis_only=False)
class NarrowConstants(FunctionPass):
    _name = "jitnet_narrow_constants"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        if types.float32 not in state.args:
            return False
        function = state.func_ir
        function._definitions = build_definitions(function.blocks)
        for block in function.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                narrow = narrowed(_constant_in(function, assignment.value))
                if narrow is not None:
                    assignment.value = ir.Global("constant", narrow, assignment.loc)
        function._definitions = build_definitions(function.blocks)
        return True


class PrecisionKeepingCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(NarrowConstants, ReconstructSSA)
        pipeline.finalize()
        return [pipeline]
