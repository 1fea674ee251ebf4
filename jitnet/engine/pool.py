"""Plans that are kept for the next call."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def capacity_for(samples: int) -> int:
    """The next power of two, so that a few plans serve every batch size."""
    return 1 << (samples - 1).bit_length()


class Pool(Generic[T]):
    """Idle plans by key. A plan that is taken belongs to one thread until it is given back.

    Plans hold addresses, so a pickled or copied pool is empty.
    """

    def __init__(self, most_keys: int) -> None:
        self._most_keys = most_keys
        self._idle: dict[Hashable, list[T]] = {}
        self._lock = threading.Lock()

    def take(self, key: Hashable, build: Callable[[], T]) -> T:
        with self._lock:
            if idle := self._idle.get(key):
                return idle.pop()
        return build()

    def give_back(self, key: Hashable, plan: T) -> None:
        with self._lock:
            self._idle[key] = [*self._idle.pop(key, []), plan]
            if len(self._idle) > self._most_keys:
                del self._idle[next(iter(self._idle))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._most_keys,)
