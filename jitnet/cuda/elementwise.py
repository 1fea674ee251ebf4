"""Kernels that treat each value by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import STEP, Kernel, all_threads, first_item, kernel
from jitnet.formulas import random

stream_key, random_bits = (on_gpu(each, np.dtype(np.int64)) for each in (random.stream_key, random.random_bits))


def activate(dtype: np.dtype, function: Callable[..., Any]) -> Kernel:
    formula = on_gpu(function, dtype)

    @kernel
    def activate(x: ndarray, y: ndarray, options: tuple) -> None:
        for i in range(first_item(), x.size, all_threads()):
            y.flat[i] = formula(x.flat[i], *options)

    return activate


def chain_one(dtype: np.dtype, derivative: Callable[..., Any]) -> Kernel:
    formula = on_gpu(derivative, dtype)

    @kernel
    def chain_one(value: ndarray, dy: ndarray, dx: ndarray, options: tuple) -> None:
        for i in range(first_item(), dy.size, all_threads()):
            dx.flat[i] = dy.flat[i] * formula(value.flat[i], *options)

    return chain_one


def chain_two(dtype: np.dtype, derivative: Callable[..., Any]) -> Kernel:
    formula = on_gpu(derivative, dtype)

    @kernel
    def chain_two(x: ndarray, y: ndarray, dy: ndarray, dx: ndarray, options: tuple) -> None:
        for i in range(first_item(), dy.size, all_threads()):
            dx.flat[i] = dy.flat[i] * formula(x.flat[i], y.flat[i], *options)

    return chain_two


@kernel
def dropout(here: ndarray, state: ndarray, stream: int, threshold: int, scale: float, x: ndarray, y: ndarray) -> None:
    """With the very bits that the CPU draws."""
    for i in range(first_item(), x.size, all_threads()):
        bits = random_bits(stream_key(state[0] + here[STEP], stream, i // x.shape[1]), i % x.shape[1])
        y.flat[i] = x.flat[i] * (scale if bits >= np.uint32(threshold) else x.dtype.type(0))


@kernel
def add(a: ndarray, b: ndarray, total: ndarray) -> None:
    for i in range(first_item(), a.size, all_threads()):
        total.flat[i] = a.flat[i] + b.flat[i]


@kernel
def multiply(a: ndarray, b: ndarray, product: ndarray) -> None:
    for i in range(first_item(), a.size, all_threads()):
        product.flat[i] = a.flat[i] * b.flat[i]
