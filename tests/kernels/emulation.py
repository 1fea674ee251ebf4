"""The bfloat16 and int8 instructions as their manuals describe them, for processors that lack them."""

import ctypes
import functools
import threading

import numpy as np
from llvmlite import ir

from jitnet.kernels.emit import I64
from jitnet.kernels.routine import Routine


def dot_pairs(self, a, b, total):
    builder, bits = self.builder, ir.VectorType(ir.IntType(32), self.lanes)
    for take, operand in ((builder.and_, -0x10000), (builder.shl, 16)):
        halves = (take(builder.bitcast(each, bits), bits([operand] * self.lanes)) for each in (a, b))
        total = Routine.multiply_add(self, *(builder.bitcast(half, self.vector) for half in halves), total)
    return total


def _memory(address, rows, size, stride):
    stretch = (ctypes.c_uint8 * ((rows - 1) * stride + size)).from_address(address)
    return np.ndarray((rows, size), np.uint8, stretch, strides=(stride, 1))


def _widened(register):
    return (register.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


class MatrixUnit:
    """One thread's registers. Any instruction before `ldtilecfg` is a fault."""

    def ldtilecfg(self, address, *_):
        settings = _memory(address, 1, 64, 0)[0]
        sizes, rows = settings[16:48].view("<u2"), settings[48:]
        assert settings[:16].tolist() == [1] + [0] * 15
        assert sizes.max() <= 64
        assert rows.max() <= 16
        assert not np.r_[sizes[8:], rows[8:]].any()
        self.registers = [np.zeros(shape, np.uint8) for shape in zip(rows[:8], sizes, strict=False)]

    def tilerelease(self, *_):
        del self.registers

    def tilezero(self, register, *_):
        self.registers[register][:] = 0

    def tileloadd64(self, register, address, stride):
        self.registers[register][:] = _memory(address, *self.registers[register].shape, stride)

    def tilestored64(self, register, address, stride):
        _memory(address, *self.registers[register].shape, stride)[:] = self.registers[register]

    def tdpbf16ps(self, total, left, right):
        """total[m, n] += left[m, 2k] right[k, 2n] + left[m, 2k + 1] right[k, 2n + 1]"""
        assert len({total, left, right}) == 3
        a, b, sums = _widened(self.registers[left]), _widened(self.registers[right]), self.registers[total]
        with np.errstate(all="ignore"):  # rows and columns beyond the edge hold anything
            sums.view(np.float32)[:] += a[:, ::2] @ b[:, ::2] + a[:, 1::2] @ b[:, 1::2]


units = {}  # by thread
_NAMES = [name for name in vars(MatrixUnit) if not name.startswith("_")]


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def _execute(number, *operands):
    getattr(units.setdefault(threading.get_ident(), MatrixUnit()), _NAMES[number])(*operands)


def matrix_instruction(builder, name, *operands):
    words = [(builder.ptrtoint if each.type.is_pointer else builder.zext)(each, I64) for each in operands]
    kind = ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()
    function = builder.inttoptr(I64(ctypes.cast(_execute, ctypes.c_void_p).value), kind)
    builder.call(function, [I64(_NAMES.index(name)), *words, *[I64(0)] * 3][:4])


def _int8_products(self, a, b, is_signed):
    """(lanes × 4) products in 32 bits, as four vectors with one of each lane's."""
    builder, wide = self.builder, ir.VectorType(ir.IntType(32), 4 * self.lanes)
    products = builder.mul((builder.sext if is_signed else builder.zext)(a, wide), builder.sext(b, wide))
    picks = (ir.Constant(self.words, list(range(first, 4 * self.lanes, 4))) for first in range(4))
    return [builder.shuffle_vector(products, products, lanes) for lanes in picks]


def vpdpbusd(self, total, a, b):
    return functools.reduce(self.builder.add, _int8_products(self, a, b, is_signed=False), total)


def sdot(self, total, a, b):
    return functools.reduce(self.builder.add, _int8_products(self, a, b, is_signed=True), total)


def vpmaddubsw_then_vpmaddwd(self, total, a, b):
    """The sum of each pair saturates at 16 bits."""
    builder, products = self.builder, _int8_products(self, a, b, is_signed=False)
    for pair in (builder.add(*products[:2]), builder.add(*products[2:])):
        for comparison, limit in ((">", 2**15 - 1), ("<", -(2**15))):
            bound = self.words([limit] * self.lanes)
            pair = builder.select(builder.icmp_signed(comparison, pair, bound), bound, pair)
        total = builder.add(total, pair)
    return total
