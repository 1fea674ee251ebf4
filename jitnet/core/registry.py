"""Names for layers, losses, optimizers and the like, shared by code, configs and model files."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from jitnet.core.errors import ArgumentTypeError, UnknownNameError

T = TypeVar("T")
Class = TypeVar("Class", bound=type)


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence with the near matches of `name`, or all the choices if none is near."""
    choices = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), choices)
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


class Registry(Generic[T]):
    """Classes by name. Case, hyphens and underscores do not count, so `max_pool2d` is `MaxPool2D`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._classes: dict[str, type[T]] = {}
        self._names: dict[type, str] = {}

    def register(self, name: str, *aliases: str) -> Callable[[Class], Class]:
        """A class decorator."""

        def add(cls: Class) -> Class:
            self._names[cls] = name
            self._classes.update(dict.fromkeys(map(_fold, (name, *aliases)), cls))
            return cls

        return add

    def __contains__(self, name: str) -> bool:
        return _fold(name) in self._classes

    def __getitem__(self, name: str) -> type[T]:
        if not isinstance(name, str) or name not in self:
            raise UnknownNameError(f"There is no {self.kind} named {name!r}. {suggest(name, self.names())}")
        return self._classes[_fold(name)]

    def names(self) -> list[str]:
        """The main name of each class."""
        return sorted(set(self._names.values()))

    def name_of(self, instance: T) -> str:
        """The name under which the class of `instance` is registered."""
        cls = type(instance)
        if cls not in self._names:
            raise UnknownNameError(f"The {self.kind} {cls.__name__} has no registered name, so it cannot be saved.")
        return self._names[cls]

    def create(self, name: str, options: Mapping[str, Any]) -> T:
        """An instance of the class called `name`, with a clear error for an unknown or missing option."""
        cls = self[name]
        signature = inspect.signature(cls)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            for key in options:
                if key not in signature.parameters:
                    raise ArgumentTypeError(f"{name} has no option {key!r}. {suggest(key, signature.parameters)}")
        try:
            signature.bind(**options)
        except TypeError as error:
            raise ArgumentTypeError(f"{name} is {error}.") from None
        return cls(**options)

    def resolve(self, given: Any, base: Any) -> T:
        """An instance of `base` from itself, its name, or a mapping of its `type` and its options."""
        if isinstance(given, base):
            return given
        if isinstance(given, str):
            return self.create(given, {})
        if isinstance(given, Mapping) and "type" in given:
            return self.create(given["type"], {key: value for key, value in given.items() if key != "type"})
        if isinstance(given, type) and issubclass(given, base):
            raise ArgumentTypeError(f"The {self.kind} is the class {given.__name__}: write {given.__name__}(...).")
        raise ArgumentTypeError(f"The {self.kind} must be an object, a name or a mapping with a 'type', got {given!r}.")
