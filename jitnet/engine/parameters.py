"""Parameters, and the two flat buffers that hold all their values and gradients."""

import math
import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitnet.core.checks import Shape
from jitnet.engine.device import CPU, Device
from jitnet.engine.held_arrays import HeldArrays
from jitnet.engine.memory import ALIGNMENT, mapped_zeros, round_up
from jitnet.engine.mirrors import on_host
from jitnet.kernels.embedding import UNLISTED

Initializer = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclass(eq=False)
class Parameter:
    """An array that a layer learns or keeps.

    Args:
        shape: As the state dict and the initializer have it.
        initializer: Takes a random generator and the shape, and returns the first value.
        axes: The order of those axes in memory, and in `value` and `gradient`, if it is another.
        is_weight: False for biases and norm parameters, which penalties and decay can leave out.
        learned: False for statistics, which get no gradient.
        is_sparse: True for a table of which an update touches only the rows used.
    """

    shape: Shape
    initializer: Initializer = field(repr=False)
    axes: Shape | None = field(default=None, kw_only=True)
    is_weight: bool = field(default=True, kw_only=True)
    learned: bool = field(default=True, kw_only=True)
    is_sparse: bool = field(default=False, kw_only=True)
    frozen: bool = field(default=False, init=False)
    offset: int = field(default=0, init=False, repr=False)  # in values, from an origin that the whole store shares
    _arrays: tuple[np.ndarray, ...] = field(default=(), init=False, repr=False)
    _store: Callable[[], Any] | None = field(default=None, init=False, repr=False)  # a weak reference

    @property
    def store(self) -> "ParameterStore | None":
        return self._store() if self._store else None

    def hand_out(self) -> np.ndarray:
        """`value` for a user, who may keep it and write to it at any time."""
        return store.held_arrays.hand_out(self.value) if (store := self.store) else self.value

    def note_new_value(self) -> None:
        if self.learned and (store := self.store):
            store.note_new_weights()

    @property
    def has_value(self) -> bool:
        return bool(self._arrays)

    @property
    def value(self) -> np.ndarray:
        """After writing to it, tell the store with `note_new_weights`."""
        return on_host(self._arrays[0])

    @property
    def gradient(self) -> np.ndarray:
        return on_host(self._arrays[1])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": tuple(map(on_host, self._arrays)), "_store": None}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """The offset at which the next parameter may begin, which is on a cache line in either float type."""
        return self.offset + round_up(self.size, ALIGNMENT // 4)

    @property
    def stored_shape(self) -> Shape:
        """The shape of `value` and `gradient`."""
        return tuple(self.shape[axis] for axis in self.axes or range(len(self.shape)))

    @property
    def trainable(self) -> bool:
        return self.learned and not self.frozen

    def initialize(self, rng: np.random.Generator) -> None:
        self.outside_view(self.value)[...] = self.initializer(rng, self.shape)
        del self.initializer  # which pickle may be unable to take

    def reserve(self, dtype: np.dtype) -> None:
        """Give it addresses but no memory, for plans that borrow the real arrays at each replay."""
        self._arrays = mapped_zeros(self.stored_shape, dtype), mapped_zeros(self.stored_shape, dtype)

    def outside_view(self, array: np.ndarray) -> np.ndarray:
        """`value` or `gradient` with its axes as in the state dict."""
        return array if self.axes is None else array.transpose(np.argsort(self.axes))


class Computed(Parameter):
    """An array of one plan, in the place of a parameter: a weight that the graph computes, or a sum over the batch.

    Args:
        is_fixed: Whether it follows from parameters alone, and so is ready before the replay's first sample.
    """

    def __init__(self, array: np.ndarray, *, is_fixed: bool = False) -> None:
        super().__init__(array.shape, _zeros)
        self._arrays, self.is_fixed = (array, array), is_fixed


def _zeros(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.zeros(shape)


class FlatView:
    """The range of the flat buffers that holds one network's parameters.

    Attributes:
        offset: That of the parameter at which the range begins.
        parts: The slices of the range that are the network's own. There are several only if parameters of other
            networks in the store lie between them.
    """

    def __init__(self, values: np.ndarray, gradients: np.ndarray, offset: int, parts: list[slice]) -> None:
        self._values, self._gradients, self.offset, self.size = values, gradients, offset, len(values)
        self.parts = parts

    @property
    def values(self) -> np.ndarray:
        return on_host(self._values)

    @property
    def gradients(self) -> np.ndarray:
        return on_host(self._gradients)


class ParameterStore:
    """The flat buffers, and the counters by which plans know that their copies of the weights are stale.

    Networks that share a parameter share a store. The gaps between parameters stay zero.
    """

    def __init__(self, parameters: Collection[Parameter], dtype: np.dtype, device: Device = CPU) -> None:
        """Move the parameters in, each to its `offset`, with the values and gradients that they already have."""
        self.dtype, self.device = dtype, device
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # the `Internals` of the networks
        self._origin = min((each.offset for each in parameters), default=0)
        size = max((each.end for each in parameters), default=0) - self._origin
        self._buffers = [device.zeros(size, dtype, resident=True) for _ in ("values", "gradients")]
        self.held_arrays = HeldArrays(self._buffers[0])
        for former in filter(None, {each.store for each in parameters}):
            former.held_arrays.make_read_only()
        for parameter in parameters:
            start, shape = parameter.offset - self._origin, parameter.stored_shape
            views = tuple(flat[start : start + parameter.size].reshape(shape) for flat in self._buffers)
            for view, old in zip(views, parameter._arrays, strict=False):
                if on_host(old).any():  # pages of zeros that are never written take no memory
                    view[...] = on_host(old)
            parameter._arrays, parameter._store = views, weakref.ref(self)
        self.frozen = frozenset(each for each in parameters if each.frozen)
        self._updates = self._training_passes = self._freezes = 0
        self._has_gradients = False
        self._used_rows = {
            each: device.zeros((2, each.shape[0] + 1), np.int32, resident=True) for each in parameters if each.is_sparse
        }
        self.note_unlisted_gradients()
        self._packed: dict[Hashable, np.ndarray] = {}
        self._derived: dict[Hashable, Parameter] = {}

    def note_new_weights(self) -> None:
        """Whoever changes them, in Python or by a replay, must say so."""
        self._updates += 1

    def note_new_statistics(self) -> None:
        """After a training pass that changed nothing else."""
        self._training_passes += 1

    def note_gradients(self) -> None:
        self._has_gradients = True

    def note_unlisted_gradients(self) -> None:
        """After writing to them in Python."""
        for used in self._used_rows.values():
            on_host(used)[0, 0] = UNLISTED

    def used_rows(self, parameter: Parameter) -> np.ndarray:
        """Of a sparse table's gradient (see `kernels.embedding`)."""
        return self._used_rows[parameter]

    def set_frozen(self, parameters: Collection[Parameter], frozen: bool) -> None:
        for parameter in parameters:
            parameter.frozen = frozen
            if frozen and parameter.gradient.any():
                parameter.gradient[...] = 0
        self.frozen = frozenset(each for each in self.frozen.union(parameters) if each.frozen)
        self._freezes += 1

    @property
    def has_gradients(self) -> bool:
        return self._has_gradients

    @property
    def version(self) -> int:
        """Goes up whenever anything that a backward pass depends on changes."""
        return self._updates + self._freezes

    @property
    def changes(self) -> int:
        """Goes up whenever anything that prediction depends on changes."""
        return self._updates + self._training_passes + self.held_arrays.changes()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._buffers)

    def view_of(self, parameters: Collection[Parameter]) -> FlatView:
        ordered = sorted(parameters, key=lambda each: each.offset)
        first = ordered[0].offset if ordered else self._origin
        parts: list[slice] = []
        for each in ordered:
            follows_on = parts and parts[-1].stop == each.offset - first
            parts.append(slice(parts.pop().start if follows_on else each.offset - first, each.end - first))
        size = parts[-1].stop if parts else 0
        values, gradients = (flat[first - self._origin :][:size] for flat in self._buffers)
        return FlatView(values, gradients, first, parts)

    def packed(self, key: Any, shape: Shape, dtype: DTypeLike | None = None) -> np.ndarray:
        """Room for a rearranged copy of a parameter, shared by all the plans that ask with the same key."""
        if key in self._packed:
            return self._packed[key]
        room = self.device.zeros(shape, dtype or self.dtype, resident=True)
        return self._packed.setdefault(key, room)  # of two threads, both get the first

    def derived(self, key: Any, like: Parameter) -> Parameter:
        """A parameter without a gradient that is computed from others, such as a weight with batch norm folded in."""
        twin = Parameter(like.shape, _zeros, axes=like.axes, learned=False)
        twin._arrays = (self.packed(key, like.value.shape),)
        return self._derived.setdefault(key, twin)
