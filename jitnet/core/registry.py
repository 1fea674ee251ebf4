"""Names for layers, losses, optimizers and the like, shared by code, configs and model files."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from jitnet.core.errors import ArgumentTypeError, UnknownNameError
from jitnet.core.scopes import setting

T = TypeVar("T")
Class = TypeVar("Class", bound=type)
_is_from_a_file = ContextVar("is_from_a_file", default=False)


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence with the near matches of `name`, or all the choices if none is near."""
    choices = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), choices)
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("jitnet.")


def as_saved() -> AbstractContextManager[None]:
    """A user's class may take a built-in name. Within the block, a spec without `defined_in` means the built-in one."""
    return setting(_is_from_a_file, True)


def construct(cls: type[T], name: str, options: Mapping[str, Any]) -> T:
    """An instance, with a clear error for an unknown or missing option."""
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


class Registry(Generic[T]):
    """Classes by name. Case, hyphens and underscores do not count, so `max_pool2d` is `MaxPool2D`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._classes: dict[str, type[T]] = {}
        self._built_in: dict[str, type[T]] = {}
        self._names: dict[type, str] = {}

    def register(self, name: str, *aliases: str) -> Callable[[Class], Class]:
        """A class decorator."""

        def add(cls: Class) -> Class:
            self._names[cls] = name
            entries = dict.fromkeys(map(_fold, (name, *aliases)), cls)
            self._classes |= entries
            if is_built_in(cls):
                self._built_in |= entries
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

    def built_in_names(self) -> list[str]:
        """Those of `names` that stand for a class of jitnet's."""
        return [name for name in self.names() if is_built_in(self[name])]

    def name_of(self, instance: T) -> str:
        """The name under which the class of `instance` is registered."""
        cls = type(instance)
        if cls not in self._names:
            raise UnknownNameError(f"The {self.kind} {cls.__name__} has no registered name, so it cannot be saved.")
        return self._names[cls]

    def spec_of(self, instance: T, options: Mapping[str, Any]) -> dict[str, Any]:
        """As a file holds it. `defined_in` is only ever shown in a message, never imported."""
        origin = {} if is_built_in(type(instance)) else {"defined_in": type(instance).__module__}
        return {"type": self.name_of(instance), **options, **origin}

    def read_spec(self, spec: Mapping[str, Any]) -> tuple[type[T], dict[str, Any]]:
        """The class and its options."""
        options = dict(spec)
        name, module = str(options.pop("type")), options.pop("defined_in", None)
        built_in = self._built_in.get(_fold(name))
        if module and self._classes.get(_fold(name)) is built_in:
            where = "the script that defined it" if module == "__main__" else f"the module {module}"
            raise UnknownNameError(
                f"The {self.kind} {name!r} is not part of jitnet. Import {where} first, which registers it; for a "
                "command, with jitnet --import MODULE."
            )
        return built_in if built_in and _is_from_a_file.get() and not module else self[name], options

    def resolve(self, given: Any, base: Any) -> T:
        """An instance of `base` from itself, its name, or a mapping of its `type` and its options."""
        if isinstance(given, base):
            return given
        if isinstance(given, str):
            given = {"type": given}
        if isinstance(given, Mapping) and "type" in given:
            cls, options = self.read_spec(given)
            return construct(cls, given["type"], options)
        if isinstance(given, type) and issubclass(given, base):
            raise ArgumentTypeError(f"The {self.kind} is the class {given.__name__}: write {given.__name__}(...).")
        raise ArgumentTypeError(f"The {self.kind} must be an object, a name or a mapping with a 'type', got {given!r}.")
