"""Notices writes to the weights through arrays that a user holds, so that plans rearrange them again."""

import threading
import weakref

import numpy as np

from jitnet.engine.mirrors import keep_on_host, on_host


class _Owner:
    """The base of one held array. Every view of that array keeps it alive."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__
        self.held: weakref.ref[np.ndarray]
        self._last_seen: np.ndarray | None = None

    def may_have_changed(self) -> bool:
        bits = on_host(self.array).view(f"u{self.array.itemsize}")  # since NaN differs from itself
        if self._last_seen is not None and np.array_equal(bits, self._last_seen):
            return False
        self._last_seen = bits.copy()
        return True


class HeldArrays:
    """Views of one flat buffer. NumPy cannot report a write, so each is compared with a copy while it is held."""

    def __init__(self, buffer: np.ndarray) -> None:
        self._buffer, self._lock = buffer, threading.Lock()
        self._owners: weakref.WeakSet[_Owner] = weakref.WeakSet()
        self._count = 0  # of the owners at the last look, and those made since
        self._changes = 0

    def hand_out(self, view: np.ndarray) -> np.ndarray:
        owner = _Owner(view)
        array = np.asarray(owner)
        owner.held = weakref.ref(array)
        with self._lock:
            self._owners.add(owner)
            self._set_count(self._count + 1)
        return array

    def changes(self) -> int:
        """Goes up if an array may have been written to since the last call."""
        if self._count:
            with self._lock:
                looks = [owner.may_have_changed() for owner in self._owners]
                self._changes += any(looks) or len(looks) != self._count  # one that is gone left no trace
                self._set_count(len(looks))
        return self._changes

    def make_read_only(self) -> None:
        """When the weights move to another buffer, where a write would be lost."""
        for owner in self._owners:
            if (array := owner.held()) is not None:
                array.flags.writeable = False

    def _set_count(self, count: int) -> None:
        keep_on_host(self._buffer, count - self._count)
        self._count = count
