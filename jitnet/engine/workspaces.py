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
        self._bytes = self._most_in_use = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> np.ndarray:
        """At least `size` bytes, which return to the pool when the array is no longer referred to."""
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.pop(0))
            fitting = [(len(block), -place) for place, block in enumerate(self._idle) if size <= len(block) <= 2 * size]
            block = self._idle.pop(-min(fitting)[1]) if fitting else self._new_block(size)
        loan = block.view()
        weakref.finalize(loan, self._returned.append, block)
        return loan

    def _new_block(self, size: int) -> np.ndarray:
        # A slightly smaller block has been outgrown, as when sequences get longer: the new one serves its plans too.
        outgrown = [place for place, block in enumerate(self._idle) if size // 2 <= len(block) < size]
        if outgrown:
            self._bytes -= len(self._idle.pop(outgrown[0]))
        self._bytes += size
        self._most_in_use = max(self._most_in_use, self._bytes - sum(map(len, self._idle)))
        while self._bytes > self._most_in_use + _SPARE_BYTES:
            self._bytes -= len(self._idle.pop(0))
        trim_heap()  # the pool cannot use what PyTorch has freed, so the two would add up
        return mapped_zeros((size,), np.uint8)


WORKSPACES = WorkspacePool()
