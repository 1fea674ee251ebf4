"""Points a linked program at other memory, so that it can work on a caller's arrays where they lie."""

from collections.abc import Sequence

import numpy as np

from jitnet.engine.linker import Binding


class Relocation:
    """Moves the addresses in a program's records that lie within some chosen arrays. Each such array is a *slot*.

    Args:
        bindings: The program's calls.
        calls: The driver's table of their entries and records. It is changed to point to copies of the records, which
            lie in one array so that one assignment can move them all.
    """

    def __init__(self, bindings: Sequence[Binding], calls: np.ndarray) -> None:
        self._words = np.concatenate([each.record for each in bindings])
        starts = np.cumsum([0, *(len(each.record) for each in bindings[:-1])])
        calls[:, 1] = self._words.ctypes.data + starts * self._words.itemsize
        pairs = zip(starts, bindings, strict=True)
        self._pointers = np.array([start + place for start, each in pairs for place in each.pointers], np.intp)
        self._linked = self._words[self._pointers]

    def _locate(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pointer into one of the arrays: its place among the words, that array's index, and the offset."""
        offsets = self._linked[:, None] - np.array([array.ctypes.data for array in arrays], np.int64)
        inside, indices = np.nonzero((offsets >= 0) & (offsets < [array.nbytes for array in arrays]))
        return self._pointers[inside], indices, offsets[inside, indices]

    def used_among(self, arrays: Sequence[np.ndarray]) -> set[int]:
        """The indices of those that the program was linked with."""
        return set(self._locate(arrays)[1].tolist())

    def choose_slots(self, arrays: Sequence[np.ndarray]) -> None:
        self._places, self._slots, self._offsets = self._locate(arrays)

    def point_at(self, addresses: Sequence[int]) -> None:
        """Take an address for each slot. The memory there must outlive the replay."""
        self._words[self._places] = np.array(addresses, np.int64)[self._slots] + self._offsets
