"""Arrays that exist twice, on the host and on a GPU, of which one side is up to date at a time.

A replay sends what the host has. Most arrays come back as soon as it ends. Large ones are *resident*: they stay on the
GPU until Python asks for them with `on_host`.
"""

import threading
from typing import Any

import numpy as np

from jitnet.engine.memory import aligned_zeros

GPU_LOCK = threading.RLock()  # held from the start of a replay to its end, and for each copy


class Mirror:
    """The owner of an array's bytes, so that any view of it leads here. `twin` is a `cuda.card.Memory`."""

    def __init__(self, twin: Any, is_resident: bool) -> None:
        self.twin, self._is_on_gpu = twin, False
        self.host_users = int(not is_resident)  # who read or write the host's side without asking for it
        self._bytes = aligned_zeros(twin.size, np.uint8)
        self._start = self._bytes.ctypes.data
        self.__array_interface__ = self._bytes.__array_interface__

    @property
    def is_resident(self) -> bool:
        return not self.host_users

    def address_of(self, view: np.ndarray) -> int:
        return self.twin.address + view.ctypes.data - self._start

    def send(self) -> None:
        if not self._is_on_gpu:
            self.twin.upload(self._start, self.twin.size)
            self._is_on_gpu = True

    def fetch(self) -> None:
        with GPU_LOCK:
            if self._is_on_gpu:
                self.twin.download(self._start, self.twin.size)
                self._is_on_gpu = False


def mirror_of(array: Any) -> Mirror | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, Mirror) else None


def keep_on_host(array: np.ndarray, users: int = 1) -> None:
    """Bring a resident array back after each replay, until these users are taken off again by a negative number."""
    if mirror := mirror_of(array):
        mirror.host_users += users


def on_host(array: Any) -> Any:
    """The array, up to date for Python to read and write until the next replay."""
    if mirror := mirror_of(array):
        mirror.fetch()
    return array
