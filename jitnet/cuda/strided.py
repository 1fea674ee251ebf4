"""Kernels that reach an operand along a walk. A thread takes a cell."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import add_flat, all_threads, first_item, twin_of
from jitnet.kernels import strided as cpu
from jitnet.kernels.strided import Walk

offset_at, position_of = (on_gpu(each, np.dtype(np.int64)) for each in (cpu.offset_at, cpu.position_of))


@twin_of(cpu.gather)
def gather(x: ndarray, walk: Walk, y: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        y.flat[i] = x.flat[offset_at(walk, i)]


@twin_of(cpu.put)
def put(x: ndarray, walk: Walk, y: ndarray) -> None:
    for i in range(first_item(), x.size, all_threads()):
        y.flat[offset_at(walk, i)] = x.flat[i]


@twin_of(cpu.map_two)
def map_two(dtype: np.dtype, function: Callable[..., Any]) -> Callable[..., None]:
    formula = on_gpu(function, dtype)

    def map_two(operands: tuple, walks: tuple, room: ndarray, y: ndarray) -> None:
        a, b = operands
        for i in range(first_item(), y.size, all_threads()):
            y.flat[i] = formula(a.flat[offset_at(walks[0], i)], b.flat[offset_at(walks[1], i)])

    return map_two


@twin_of(cpu.map_three)
def map_three(dtype: np.dtype, function: Callable[..., Any]) -> Callable[..., None]:
    formula = on_gpu(function, dtype)

    def map_three(operands: tuple, walks: tuple, room: ndarray, y: ndarray) -> None:
        (a, b, c), (of_a, of_b, of_c) = operands, walks
        for i in range(first_item(), y.size, all_threads()):
            y.flat[i] = formula(a.flat[offset_at(of_a, i)], b.flat[offset_at(of_b, i)], c.flat[offset_at(of_c, i)])

    return map_three


@twin_of(cpu.take)
def take(x: ndarray, walk: Walk, indices: ndarray, index_walk: Walk, count: int, stride: int, y: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        y.flat[i] = x.flat[offset_at(walk, i) + stride * position_of(indices.flat[offset_at(index_walk, i)], count)]


@twin_of(cpu.scatter)
def scatter(y: ndarray, walk: Walk, indices: ndarray, index_walk: Walk, count: int, stride: int, x: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        add_flat(x, offset_at(walk, i) + stride * position_of(indices.flat[offset_at(index_walk, i)], count), y.flat[i])


@twin_of(cpu.resample)
def resample(
    x: ndarray, sample_size: int, starts: ndarray, offsets: ndarray, weights: ndarray, channels: int, y: ndarray
) -> None:
    for i in range(first_item(), y.size, all_threads()):
        (sample, position), total = divmod(i // channels, len(starts) - 1), x.dtype.type(0)
        for term in range(starts[position], starts[position + 1]):
            total += weights[term] * x.flat[sample * sample_size + offsets[term] + i % channels]
        y.flat[i] = total
