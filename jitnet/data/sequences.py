"""Sequences of different lengths, held as one array of all their steps."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jitnet.core.errors import DataError, ShapeError
from jitnet.data import arrays

T = TypeVar("T")


@dataclass(frozen=True)
class Spans:
    """Where each sequence lies among the steps. `padded_to` is the length that they came in, or None for a list."""

    starts: np.ndarray
    lengths: np.ndarray
    padded_to: int | None

    @classmethod
    def in_a_row(cls, lengths: np.ndarray, padded_to: int | None) -> "Spans":
        return cls(np.cumsum(lengths) - lengths, lengths, padded_to)

    def steps_of(self, samples: np.ndarray) -> np.ndarray:
        return steps_in(self.starts[samples], self.lengths[samples])

    def as_given(self, steps: np.ndarray) -> Any:
        """A list of arrays, or one array that is padded with zeros."""
        if self.padded_to is None:
            return np.split(steps, self.starts[1:])
        padded = np.zeros((len(self.lengths), self.padded_to, *steps.shape[1:]), steps.dtype)
        padded[is_data(self.lengths, self.padded_to)] = steps
        return padded

    def checked(self, name: str, check: Callable[[str, slice], T]) -> T:
        """Call `check` on all the steps. If it raises, find the sequence at fault, so that the message names it."""
        try:
            return check(name, slice(None))
        except DataError:
            for index, (start, length) in enumerate(zip(self.starts, self.lengths, strict=True)):
                check(f"{name}[{index}]", slice(start, start + length))
            raise


def steps_in(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def is_data(lengths: np.ndarray, steps: int) -> np.ndarray:
    """(samples, steps), False for padding."""
    return np.arange(steps) < lengths[:, None]


def _members(given: Any) -> list[Any]:
    """Those of a list, or of an array or a data frame's column that holds objects."""
    holds_objects = getattr(given, "dtype", None) == object and np.ndim(given) == 1  # noqa: E721
    return list(given) if holds_objects or isinstance(given, list | tuple) else []


def is_ragged(given: Any) -> bool:
    return len(set(map(operator.length_hint, _members(given)))) > 1


def is_list_of_sequences(given: Any) -> bool:
    """As opposed to an array, or to nested lists that are one."""
    members = _members(given)
    if not members or not np.iterable(members[0]):
        return False
    return hasattr(members[0], "ndim") or hasattr(given, "dtype") or is_ragged(members)


def check_lengths(name: str, given: Any, count: int) -> np.ndarray:
    lengths = arrays.as_numbers(name, given)
    if lengths.shape != (count,):
        raise ShapeError(f"{name} must have shape ({count},), one for each sequence, got {lengths.shape}.")
    is_bad = ~((lengths >= 1) & (lengths < 2**53) & (lengths == np.rint(lengths)))
    if is_bad.any():
        raise DataError(f"{name} must hold whole numbers of at least 1, but {arrays.first_of(name, lengths, is_bad)}.")
    return lengths.astype(np.int64)


def as_steps(name: str, given: Any, lengths: Any = None, lengths_name: str = "lengths") -> tuple[np.ndarray, Spans]:
    """From a list of sequences or an array (n, steps, ...). Steps beyond `lengths` are left out, unread."""
    if is_list_of_sequences(given):
        members = [arrays.as_numbers(f"{name}[{index}]", each) for index, each in enumerate(given)]
        for index, member in enumerate(members):
            if not member.ndim or not len(member) or member.shape[1:] != members[0].shape[1:]:
                raise ShapeError(
                    f"Each sequence needs at least one step, and all steps one shape, but {name}[{index}] has shape "
                    f"{member.shape}" + (f" and {name}[0] has {members[0].shape}." if index else ".")
                )
        held, padded_to = np.array([len(member) for member in members]), None
    else:
        padded = arrays.as_numbers(name, given)
        if padded.ndim < 2 or 0 in padded.shape[:2]:
            raise ShapeError(f"{name} must have shape (n, steps, ...) with at least one of each, got {padded.shape}.")
        held, padded_to = np.full(len(padded), padded.shape[1]), padded.shape[1]
    used = held if lengths is None else check_lengths(lengths_name, lengths, len(held))
    if (used > held).any():
        index = int(np.argmax(used > held))
        raise ShapeError(f"{name}[{index}] has {held[index]} steps, but {lengths_name}[{index}] is {used[index]}.")
    if padded_to is None:
        steps = np.concatenate([member[:length] for member, length in zip(members, used, strict=True)])
    else:
        steps = padded.reshape(-1, *padded.shape[2:]) if (used == held).all() else padded[is_data(used, padded_to)]
    return steps, Spans.in_a_row(used, padded_to)


def as_matching_steps(name: str, given: Any, spans: Spans) -> np.ndarray:
    """Targets, weights or gradients with one entry for each step of an output, padded as it is or not at all."""
    if not is_list_of_sequences(given) and np.ndim(given) == 1:
        raise ShapeError(
            f"{name} has one value for each sequence, but the output has one for each step. Give one for each step, or "
            "end with a recurrent layer without return_sequences."
        )
    steps, own = as_steps(name, given)
    if len(own.lengths) != len(spans.lengths):
        raise ShapeError(f"{name} must have {len(spans.lengths)} samples, as the input has, got {len(own.lengths)}.")
    is_wrong = (own.lengths != spans.lengths) & (own.lengths != (spans.padded_to or spans.lengths.max()))
    if is_wrong.any():
        index = np.argmax(is_wrong)
        raise ShapeError(
            f"{name}[{index}] must have {spans.lengths[index]} steps, as the output has, got {own.lengths[index]}."
        )
    return steps if (own.lengths == spans.lengths).all() else steps[steps_in(own.starts, spans.lengths)]
