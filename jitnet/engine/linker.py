"""Gives a plan's buffers their memory and turns its calls into the tables that the driver reads."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from jitnet.core.compile import Kernel
from jitnet.core.entry import HERE_TYPE, OWN_SAMPLES, WHOLE_BATCH, CallableEntry
from jitnet.core.memory_limit import require_memory
from jitnet.engine.memory import Lifetime, aligned_zeros, place, round_up
from jitnet.engine.operands import HERE, Borrowed, Buffer, PerShard, Scratch, Tensor
from jitnet.engine.schedule import Call, LoopCall, Stage, flattened, spans_of_use

_PAGE = 4096


@functools.cache
def _array_type(dtype: np.dtype, rank: int, aligned: bool = True) -> types.Array:
    return types.Array(from_dtype(dtype), rank, "C", aligned=aligned)


def _type_of(value: Any, encode: Callable[[Any], types.Type]) -> types.Type:
    """If `encode` called itself, that cycle would keep a dropped plan's workspace until the garbage collector ran."""
    if value is HERE:
        return HERE_TYPE
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(member, encode) for member in value], type(value))
    return encode(value)


class Binding(NamedTuple):
    """One call as the driver reads it (see `core.entry`). The record is valid while the arguments live."""

    entry: int
    record: np.ndarray
    pointers: list[int]  # the places in the record that hold the address of an array with at least one value


class Workspace:
    """The memory of one plan.

    A buffer that only one chain uses holds a chunk of samples for each thread, so it stays in that core's cache. The
    others hold the whole batch. Both kinds reuse the memory of buffers that are no longer needed.
    """

    def __init__(self, stages: list[Stage], capacity: int, threads: int, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._loop_tables: list[Any] = []  # kept alive, since records hold their addresses
        chains = [(index, chain) for index, stage in enumerate(stages) for chain in stage.chains]
        places = [(stage, chain) for stage, chain in chains for _ in flattened(chain.calls)]
        spans = spans_of_use(call for _, chain in chains for call in chain.calls)
        in_thread, in_batch = {}, {}
        for owner, (first_call, last_call) in spans.items():
            (first_stage, first_chain), (last_stage, last_chain) = places[first_call], places[last_call]
            size = owner.dtype.itemsize * (math.prod(owner.shape) if isinstance(owner, Scratch) else owner.size)
            chunk = 1 if isinstance(owner, Scratch) else first_chain.chunk if first_chain.items == WHOLE_BATCH else 0
            if first_chain is last_chain and chunk:
                in_thread[owner] = Lifetime(first_call, last_call, size * chunk)
            else:
                # Shards drift apart within a stage, so only a barrier frees memory that they share.
                in_batch[owner] = Lifetime(first_stage, last_stage, size * capacity)
        self._thread_offsets, thread_bytes = place(in_thread)
        self._batch_offsets, self._threads_start = place(in_batch)
        self._thread_bytes = round_up(thread_bytes, _PAGE)
        size = self._threads_start + threads * self._thread_bytes
        require_memory(size, f"A batch of {capacity:,}", "Use a smaller batch or smaller samples.")
        self.memory = aligned_zeros(size, np.uint8)

    def _locate(self, owner: Buffer | Scratch) -> list[int]:
        """The address, and the bytes for each sample, shard and thread."""
        base = self.memory.ctypes.data
        if owner in self._thread_offsets:
            return [base + self._threads_start + self._thread_offsets[owner], 0, 0, self._thread_bytes]
        assert isinstance(owner, Buffer)
        address = base + self._batch_offsets[owner] if owner.array is None else owner.array.ctypes.data
        return [address, owner.size * owner.dtype.itemsize, 0, 0]

    def bind_call(self, call: Call, per_sample: bool) -> Binding:
        if not isinstance(call, LoopCall):
            return self.bind(call.kernel, call.arguments, per_sample)
        inner = [self.bind_call(each, per_sample) for each in call.calls]
        table = np.array([(entry, record.ctypes.data) for entry, record, _ in inner], np.int64)
        self._loop_tables.append((inner, table))
        return self.bind(call.kernel, (HERE, table, call.head, *call.arguments), per_sample)

    def bind(self, kernel: Kernel, arguments: tuple[Any, ...], per_sample: bool) -> Binding:
        words: list[int] = []
        pointers: list[int] = []
        borrowed: list[tuple[Borrowed, int]] = []
        exposed: list[tuple[Buffer, int]] = []

        def encode(value: Any) -> types.Type:
            if isinstance(value, Tensor | Scratch | np.ndarray) and 0 not in value.shape:
                pointers.append(len(words))
            if isinstance(value, Tensor):
                where = self._locate(value.buffer)
                if value.buffer.array is not None:
                    exposed.append((value.buffer, len(words)))
                words.extend(
                    [*where, OWN_SAMPLES, value.size] if per_sample else [where[0], 0, 0, 0, WHOLE_BATCH, value.size]
                )
                return _array_type(value.buffer.dtype, 2)
            if isinstance(value, Scratch):
                words.extend([*self._locate(value), *value.shape])
                return _array_type(value.dtype, len(value.shape))
            if isinstance(value, PerShard):
                words.extend([value.rows.ctypes.data, 0, value.rows.strides[0], 0, *value.shape])
                return _array_type(value.rows.dtype, len(value.shape))
            if isinstance(value, Borrowed):
                borrowed.append((value, len(words)))
                words.extend([0] * 6)
                return _array_type(value.dtype, 2, aligned=False)  # as one that is mapped from an .npz file may not be
            if isinstance(value, np.ndarray):
                assert value.flags.c_contiguous
                words.extend([value.ctypes.data, 0, 0, 0, *value.shape])
                return _array_type(value.dtype, value.ndim)
            if isinstance(value, float):
                words.append(int(np.float64(value).view(np.int64)))
                return from_dtype(self.dtype)
            words.append(int(value))
            return types.int64

        entry = kernel.address(tuple(_type_of(each, encode) for each in arguments))
        record = np.array(words, np.int64)
        for value, position in borrowed:
            value.records.append(record[position : position + 6])
        for buffer, position in exposed:
            buffer.words.append(record[position : position + 1])
        return Binding(entry, record, pointers)


def call_once(kernel: Kernel, *arguments: Any) -> None:
    """Call a kernel on arrays, outside any plan. It has one item to do, and its Python floats are float32."""
    entry, record, _ = Workspace([], 1, 1, np.dtype(np.float32)).bind(kernel, arguments, False)
    CallableEntry(entry)(record.ctypes.data, 0, 1, 0, 0, 1, 0)
