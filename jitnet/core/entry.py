"""The one calling convention of all kernels, which lets a compiled loop run any plan.

    status = entry(record, start, stop, shard, thread, batch, step)

`record` points to the kernel's arguments as 64-bit words. A number is one word. A tuple is its members' words. An
array is its address, its bytes per sample, per shard and per thread, and its shape: the entry moves the address on, so
that the kernel sees an ordinary array of just its own part. A `Here` takes no words.
"""

import ctypes
import itertools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array


class Here(NamedTuple):
    """Which part of the work one call of a kernel is to do."""

    start: int
    stop: int
    shard: int
    thread: int
    batch: int  # samples in this step
    step: int  # position among the steps of one replay


HERE_TYPE = types.NamedUniTuple(types.int64, len(Here._fields), Here)

# Stand-ins for the length of an array's first axis
OWN_SAMPLES = -1
WHOLE_BATCH = -2

WORD = ir.IntType(64)
ENTRY_TYPE = ir.FunctionType(WORD, [WORD] * (1 + len(Here._fields)))
# ctypes converts a number to a pointer faster than to an integer, and both are one word
CallableEntry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(Here._fields)))


def emit_entry(symbol: str, compiled: Any) -> ir.Module:
    """A module whose function `symbol` unpacks a record, calls Numba's `compiled` and returns 1 if that raised."""
    context = compiled.target_context
    module = context.create_module(symbol)
    function = ir.Function(module, ENTRY_TYPE, symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    record, *position = function.args
    here = Here(*position)
    positions = itertools.count()

    def next_word() -> ir.Value:
        return builder.load(builder.gep(builder.inttoptr(record, WORD.as_pointer()), [WORD(next(positions))]))

    def unpack_array(kind: types.Array) -> ir.Value:
        address = next_word()
        for index in (here.start, here.shard, here.thread):
            address = builder.add(address, builder.mul(index, next_word()))
        shape = [next_word() for _ in range(kind.ndim)]
        for stand_in, length in ((OWN_SAMPLES, builder.sub(here.stop, here.start)), (WHOLE_BATCH, here.batch)):
            shape[0] = builder.select(builder.icmp_signed("==", shape[0], WORD(stand_in)), length, shape[0])
        element = context.get_data_type(kind.dtype)
        strides = [WORD(context.get_abi_sizeof(element))]
        for size in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        array = context.make_array(kind)(context, builder)
        populate_array(array, builder.inttoptr(address, element.as_pointer()), shape, strides, strides[-1], None)
        return array._getvalue()

    def unpack(kind: types.Type) -> ir.Value:
        if kind == HERE_TYPE:
            return cgutils.pack_array(builder, position)
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, [unpack(member) for member in kind])
        if isinstance(kind, types.Array):
            return unpack_array(kind)
        if isinstance(kind, types.Float):
            return context.cast(builder, builder.bitcast(next_word(), ir.DoubleType()), types.float64, kind)
        return context.cast(builder, next_word(), types.int64, kind)

    arguments = [unpack(kind) for kind in compiled.signature.args]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)
    builder.ret(builder.zext(status.is_error, WORD))
    return module
