"""Checks of scalar options. Each returns the value in its plain Python type."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from jitnet.core.registry import suggest

Shape = tuple[int, ...]
PerAxis = int | Sequence[int]
Check = Callable[[str, Any], Any]  # of a name and a value
MOST_VALUES = 2**31 - 1  # in one sample, anywhere in a network


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be a whole number, got {value!r}.")
    if int(value) < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def count(name: str, value: Any, most: int = 2**53) -> int:
    """A count that was read from a file, and so may be anything."""
    if integer(name, value, 0) > most:
        raise ArgumentError(f"{name} must be at most {most}, got {value}.")
    return int(value)


def number(
    name: str,
    value: Any,
    *,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    """A finite number within the inclusive bounds `minimum` and `maximum` and the exclusive `above` and `below`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}.")
    if not (minimum <= float(value) <= maximum and above < float(value) < below):
        bounds = {"at least": minimum, "above": above, "at most": maximum, "below": below}
        wanted = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound))
        raise ArgumentError(f"{name} must be {wanted or 'finite'}, got {value}.")
    return float(value)


def not_negative(name: str, value: Any) -> float:
    return number(name, value, minimum=0)


def positive(name: str, value: Any) -> float:
    return number(name, value, above=0)


def fraction(name: str, value: Any) -> float:
    return number(name, value, minimum=0, maximum=1)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} cannot be {value!r}. {suggest(value, choices)}")
    return value


def per_axis(name: str, value: Any, axes: int, minimum: int = 1) -> Shape:
    """One whole number for each of `axes` axes, from a single number or a sequence."""
    values = list(value) if isinstance(value, list | tuple) else [value] * axes
    if len(values) != axes:
        raise ArgumentError(f"{name} must be one number or {axes}, one for each axis, got {value!r}.")
    checked = tuple(integer(name, each, minimum) for each in values)
    if max(checked, default=0) > MOST_VALUES:
        raise ArgumentError(f"{name} can be at most {MOST_VALUES:,}, got {value!r}.")
    return checked


def sizes(name: str, value: Any) -> Shape:
    """One or more whole numbers, from a number or a sequence."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not values:
        raise ArgumentError(f"{name} needs at least one size, got {value!r}.")
    return tuple(integer(f"Each size in {name}", size) for size in values)


def shape(name: str, value: Any) -> Shape:
    """The shape of one sample."""
    axes = sizes(name, value)
    if len(axes) > 32 or math.prod(axes) > MOST_VALUES:
        raise ShapeError(f"A sample can have 32 axes and {MOST_VALUES:,} values, but {name} is {axes}.")
    return axes


def open_shape(name: str, value: Any) -> Shape:
    """Like `shape`, but the first size may be None."""
    if isinstance(value, list | tuple) and any(size is None for size in value[1:]):
        raise ArgumentError(f"Only the first size in {name}, the number of steps, may be None, got {value!r}.")
    if not (isinstance(value, list | tuple) and value and value[0] is None):
        return shape(name, value)
    return opened(shape(name, [1, *(integer(f"Each size after the first in {name}", size) for size in value[1:])])[1:])


def opened(step: Sequence[int]) -> Any:
    """The shape of a sequence of any length, given that of one step."""
    return None, *step
