"""Classes made from formulas: their constructors take the formula's options."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")


def formula_class(
    base: type[T], function: Callable[..., Any], options: Sequence[inspect.Parameter], /, **members: Any
) -> type[T]:
    """A subclass of `base` that stands where `function` stood, so that pickle finds it."""
    for option in options:
        if option.kind is option.POSITIONAL_OR_KEYWORD and (hasattr(base, option.name) or option.name == "name"):
            raise ArgumentError(f"An option of {function.__name__} cannot be called {option.name!r}: that is taken.")
    members = {"__doc__": function.__doc__, "__module__": function.__module__, **members}
    return type(function.__name__, (base,), {"__signature__": inspect.Signature(options), **members})


def formula_options(cls: type, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, float]:
    """The numbers given for the class's options, with its defaults for the rest."""
    signature = inspect.signature(cls)
    try:
        given = signature.bind(*values, **named)
    except TypeError as error:
        raise ArgumentTypeError(f"{cls.__name__}: {error}.") from None
    given.apply_defaults()
    options = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    return {name: checks.number(name, given.arguments[name]) for name in options}


def is_being_decorated(function: Any) -> bool:
    """Whether the caller is a decorator of this function, without brackets. Otherwise it is a derivative."""
    code, user = getattr(function, "__code__", None), sys._getframe(2)
    is_on_its_line = code and (code.co_filename, code.co_firstlineno) == (user.f_code.co_filename, user.f_lineno)
    return bool(is_on_its_line) and function.__name__ != "<lambda>"
