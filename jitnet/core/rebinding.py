"""A copy of a formula in which the names of other functions mean something else."""

import types
from collections.abc import Callable
from typing import Any


def rebound(
    function: Any,
    replacement: Callable[[Any], Any],
    constant: Callable[[Any], Any] = lambda value: value,
    code: types.CodeType | None = None,
) -> Callable[..., Any]:
    """`replacement` is given each function that it refers to, also as `math.exp`, and `constant` everything else."""
    code = code or function.__code__
    names = code.co_names

    def converted(value: Any) -> Any:
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType) and value is not function:
            return replacement(value)
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("math", "jitnet"):
            twin = types.ModuleType(value.__name__)
            members = {name: vars(value)[name] for name in names if vars(value).get(name, value) is not value}
            vars(twin).update({name: converted(member) for name, member in members.items()})
            return twin
        return constant(value)

    known = {name: converted(function.__globals__[name]) for name in names if name in function.__globals__}
    return types.FunctionType(
        code.replace(co_consts=tuple(map(converted, code.co_consts))),
        function.__globals__ | known,
        function.__name__,
        function.__defaults__ and tuple(map(converted, function.__defaults__)),
        tuple(types.CellType(converted(cell.cell_contents)) for cell in function.__closure__ or ()),
    )
