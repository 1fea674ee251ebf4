"""Kernels that treat each value by itself."""

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import STEP, all_threads, first_item, twin_of
from jitnet.formulas import random
from jitnet.kernels import elementwise as cpu

stream_key, random_bits = (on_gpu(each, np.dtype(np.int64)) for each in (random.stream_key, random.random_bits))
_uniform_at = on_gpu(random.uniform_at, np.dtype(np.int64))


@twin_of(cpu.dropout)
def dropout(here: ndarray, state: ndarray, stream: int, threshold: int, scale: float, x: ndarray, y: ndarray) -> None:
    """With the very bits that the CPU draws."""
    for i in range(first_item(), x.size, all_threads()):
        bits = random_bits(stream_key(state[0] + here[STEP], stream, i // x.shape[1]), i % x.shape[1])
        y.flat[i] = x.flat[i] * (scale if bits >= np.uint32(threshold) else x.dtype.type(0))


@twin_of(cpu.draw_uniform)
def draw_uniform(here: ndarray, state: ndarray, stream: int, y: ndarray) -> None:
    for i in range(first_item(), y.size, all_threads()):
        y.flat[i] = _uniform_at(stream_key(state[0] + here[STEP], stream, i // y.shape[1]), i % y.shape[1])
