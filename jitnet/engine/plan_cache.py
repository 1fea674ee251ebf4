"""Plans that are kept for the next call."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)
_TIMES_THE_LARGEST = 1.75
_lock = threading.RLock()  # the garbage collector may give a plan back at any time
if hasattr(os, "register_at_fork"):  # or a child could find it held by a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def capacity_for(samples: int) -> int:
    """The next power of two, so that a few plans serve every batch size."""
    return 1 << (samples - 1).bit_length()


def steps_for(lengths: Any) -> Any:
    """What sequences are padded to: up to 3 steps or a quarter more, so that a few plans serve every length."""
    grain = np.maximum(4, 1 << np.maximum(np.frexp(lengths - 1)[1] - 3, 0))
    return -(-lengths // grain) * grain


class PlanCache(Generic[T]):
    """Idle plans by key. A plan that is taken belongs to one thread until it is given back.

    A new plan pushes out those that have been idle longest, until they all take less than twice the largest, or
    `spare_bytes`. Plans hold addresses, so a pickled or copied cache is empty.
    """

    def __init__(self, most_keys: int, spare_bytes: int = 16 << 20) -> None:
        self._most_keys, self._spare_bytes = most_keys, spare_bytes
        self._idle: dict[Hashable, list[T]] = {}

    def _take(self, key: Hashable, build: Callable[[], T]) -> T:
        with _lock:
            if idle := self._idle.get(key):
                return idle.pop()
        plan = build()
        self._make_room(plan.nbytes)  # before it has run, and so before the system has given it any pages
        return plan

    def _make_room(self, size: int) -> None:
        with _lock:
            sizes = [plan.nbytes for idle in self._idle.values() for plan in idle]
            excess = size + sum(sizes) - max(self._spare_bytes, _TIMES_THE_LARGEST * max([size, *sizes]))
            for idle in self._idle.values():
                while idle and excess > 0:
                    excess -= idle.pop().nbytes

    def give_back(self, key: Hashable, plan: T) -> None:
        with _lock:
            idle = self._idle[key] = self._idle.pop(key, [])
            idle.append(plan)
            if len(self._idle) > self._most_keys:
                del self._idle[next(iter(self._idle))]

    def borrow(self, key: Hashable, build: Callable[[], T]) -> "Loan[T]":
        """For a `with` block."""
        return Loan(self, key, self._take(key, build))

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, (self._most_keys, self._spare_bytes)


class Loan(Generic[T]):
    def __init__(self, cache: PlanCache[T], key: Hashable, plan: T) -> None:
        self._cache, self._key, self.plan = cache, key, plan

    def give_back(self) -> None:
        self._cache.give_back(self._key, self.plan)

    def __enter__(self) -> T:
        return self.plan

    def __exit__(self, *error: object) -> None:
        self.give_back()
