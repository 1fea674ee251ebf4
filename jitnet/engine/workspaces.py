"""Memory for the intermediate values of plans that borrow everything."""

import threading
import weakref

import numpy as np

from jitnet.engine.memory import mapped_zeros, trim_heap

_SPARE_BYTES = 32 << 20  # that may lie idle beyond the most that was ever in use at once


class WorkspacePool:
    """Fresh pages cost more than a small model's step, so blocks are kept for the next plan that they fit."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []  # the longest idle first
        self._returned: list[np.ndarray] = []  # by the garbage collector, which may run at any time and takes no lock
        self._users: dict[int, int] = {}  # the id of each block's last user, by the block's
        self._bytes = self._most_in_use = 0
        self._lock = threading.Lock()

    def take(self, size: int, user: object = None) -> np.ndarray:
        """At least `size` bytes, which return to the pool when the array is no longer referred to.

        A much larger block is left for others, unless this `user` had it last, as for a batch of longer sequences.
        """
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.pop(0))
            fitting = [
                (len(block), -place)
                for place, block in enumerate(self._idle)
                if size <= len(block) and (len(block) <= 2 * size or (user and self._users[id(block)] == id(user)))
            ]
            block = self._idle.pop(-min(fitting)[1]) if fitting else self._new_block(size)
            self._users[id(block)] = id(user)
        loan = block.view()
        weakref.finalize(loan, self._returned.append, block)
        return loan

    def _drop(self, place: int) -> None:
        self._bytes -= len(block := self._idle.pop(place))
        del self._users[id(block)]

    def _new_block(self, size: int) -> np.ndarray:
        # A slightly smaller block has been outgrown, as when sequences get longer: the new one serves its plans too.
        outgrown = [place for place, block in enumerate(self._idle) if size // 2 <= len(block) < size]
        if outgrown:
            self._drop(outgrown[0])
        self._bytes += size
        self._most_in_use = max(self._most_in_use, self._bytes - sum(map(len, self._idle)))
        while self._bytes > self._most_in_use + _SPARE_BYTES:
            self._drop(0)
        trim_heap()  # the pool cannot use what PyTorch has freed, so the two would add up
        return mapped_zeros((size,), np.uint8)


WORKSPACES = WorkspacePool()
