"""What the driver needs from the processor: atomic counters, calls by address and the denormal mode."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitnet.core import cpu
from jitnet.core.entry import ENTRY_TYPE
from jitnet.kernels.emit import I32, I64, call_intrinsic
from jitnet.kernels.vector import element_pointer

_VOID = ir.VoidType()
# Flush-to-zero and denormals-are-zero in MXCSR; FZ in FPCR
FLUSH_DENORMALS = {"x86_64": 0x8040, "aarch64": 1 << 24}.get(cpu.architecture(), 0)


@intrinsic
def atomic_read(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        return builder.load_atomic(element_pointer(context, builder, array, *values), "acquire", 8)

    return types.int64(array, types.int64), generate


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        builder.atomic_rmw("add", element_pointer(context, builder, array, *values[:2]), values[2], "acq_rel")

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def claim(_: Any, array: Any, index: Any, turn: Any) -> Any:
    """Move a counter past `turn`. Of all the threads that try, one gets True."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        pointer = element_pointer(context, builder, array, *values[:2])
        before = builder.atomic_rmw("max", pointer, builder.add(values[2], I64(1)), "acq_rel")
        return builder.icmp_signed("<=", before, values[2])

    return types.boolean(array, types.int64, types.int64), generate


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this thread is spinning."""

    def generate(_: Any, builder: ir.IRBuilder, *__: Any) -> None:
        if cpu.architecture() == "x86_64":
            call_intrinsic(builder, "llvm.x86.sse2.pause", _VOID)
        elif cpu.architecture() == "aarch64":
            call_intrinsic(builder, "llvm.aarch64.hint", _VOID, I32(1))

    return types.void(), generate


@intrinsic
def ticks(_: Any) -> Any:
    """A counter that rises at a steady rate, or 0 on a processor that has none."""

    def generate(_: Any, builder: ir.IRBuilder, *__: Any) -> ir.Value:
        if cpu.architecture() == "aarch64":  # where LLVM's steady counter is 0, and its cycle counter is forbidden
            register = builder.module.add_metadata(["cntvct_el0"])
            return call_intrinsic(builder, "llvm.read_volatile_register.i64", I64, register)
        name = "llvm.readcyclecounter" if cpu.architecture() == "x86_64" else "llvm.readsteadycounter"
        return call_intrinsic(builder, name, I64)

    return types.int64(), generate


@intrinsic
def call_function(_: Any, address: Any) -> Any:
    """Call a C function that takes nothing."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.void(types.int64), generate


@intrinsic
def call_entry(
    _: Any, entry: Any, record: Any, start: Any, stop: Any, shard: Any, thread: Any, batch: Any, step: Any
) -> Any:
    """Call a kernel (see `core.entry`)."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        return builder.call(builder.inttoptr(values[0], ENTRY_TYPE.as_pointer()), values[1:])

    return types.int64(*[types.int64] * 8), generate


@intrinsic
def float_mode(_: Any) -> Any:
    """This thread's floating-point control register."""

    def generate(_: Any, builder: ir.IRBuilder, *__: Any) -> ir.Value:
        if cpu.architecture() == "x86_64":
            slot = cgutils.alloca_once(builder, I32)
            call_intrinsic(builder, "llvm.x86.sse.stmxcsr", _VOID, slot)
            return builder.zext(builder.load(slot), I64)
        return call_intrinsic(builder, "llvm.aarch64.get.fpcr", I64) if cpu.architecture() == "aarch64" else I64(0)

    return types.int64(), generate


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> None:
        if cpu.architecture() == "x86_64":
            slot = cgutils.alloca_once_value(builder, builder.trunc(values[0], I32))
            call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", _VOID, slot)
        elif cpu.architecture() == "aarch64":
            call_intrinsic(builder, "llvm.aarch64.set.fpcr", _VOID, values[0])

    return types.void(types.int64), generate
