"""Constructor arguments, which objects keep in attributes of the same names so that they can be saved."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from jitnet.core.checks import Check
from jitnet.core.errors import ArgumentTypeError, StateError


def options_of(instance: object, also: Iterable[str] = ()) -> dict[str, Any]:
    """The constructor arguments that rebuild `instance`, which keeps each in an attribute of the same name."""
    declared = inspect.signature(type(instance)).parameters.values()
    names = [p.name for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)] + list(also)
    missing = [name for name in names if not hasattr(instance, name)]
    if missing:
        raise ArgumentTypeError(
            f"{type(instance).__name__} must keep its argument {missing[0]!r} in self.{missing[0]} to be saved."
        )
    return {name: getattr(instance, name) for name in names}


@functools.cache
def _fixed_names(cls: Any) -> frozenset[str]:
    return frozenset(inspect.signature(cls).parameters)


class FixedOptions:
    """Refuses a new value for a constructor argument: plans have the old one built in, and would ignore it."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _fixed_names(type(self)) and name in vars(self):  # type: ignore[arg-type]
            raise StateError(f"{name} is fixed once a {type(self).__name__} is made. Make a new one.")
        super().__setattr__(name, value)


class CheckedOptions:
    """Checks an option whenever it is set, and not only in the constructor. `_checks` adds to those of the bases."""

    _checks: ClassVar[Mapping[str, Check]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._checks = {
            name: check for base in cls.__mro__[::-1] for name, check in vars(base).get("_checks", {}).items()
        }

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._checks[name](name, value) if name in self._checks else value)


def overrides(instance: object, base: type, method: str) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is not getattr(base, method)


def as_call(instance: object) -> str:
    """As in "Huber(delta=1.0)"."""
    options = ", ".join(f"{key}={value!r}" for key, value in options_of(instance).items())
    return f"{type(instance).__name__}({options})"
