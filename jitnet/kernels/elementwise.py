"""Kernels that treat each value by itself: activations, dropout and arithmetic."""

import functools

import numpy as np
from numpy import ndarray

from jitnet.core.compile import Kernel, kernel, kernel_of
from jitnet.core.entry import Here
from jitnet.formulas.activations import ActivationFormula
from jitnet.formulas.random import random_bits, stream_key


@functools.cache
def activation_kernels(activation: ActivationFormula) -> tuple[Kernel, Kernel]:
    """The forward and backward kernels. The second takes the one or two tensors that the derivative reads."""
    function, derivative = activation.function, activation.derivative

    @kernel_of(function)
    def activate(x: ndarray, y: ndarray, options: tuple) -> None:
        for i in range(x.size):
            y.flat[i] = function(x.flat[i], *options)

    @kernel_of(function, derivative)
    def chain_one(value: ndarray, dy: ndarray, dx: ndarray, options: tuple) -> None:
        for i in range(dy.size):
            dx.flat[i] = dy.flat[i] * derivative(value.flat[i], *options)

    @kernel_of(function, derivative)
    def chain_two(x: ndarray, y: ndarray, dy: ndarray, dx: ndarray, options: tuple) -> None:
        for i in range(dy.size):
            dx.flat[i] = dy.flat[i] * derivative(x.flat[i], y.flat[i], *options)

    return activate, chain_two if activation.reads == "xy" else chain_one


@kernel
def dropout(here: Here, state: ndarray, stream: int, threshold: int, scale: float, x: ndarray, y: ndarray) -> None:
    """Zero the values whose 32 random bits are below `threshold`, and scale the rest. It is its own adjoint."""
    zero = x.dtype.type(0)
    for sample in range(len(x)):
        key = stream_key(state[0] + here.step, stream, here.start + sample)
        for i in range(x.shape[1]):
            y[sample, i] = x[sample, i] * (scale if random_bits(key, i) >= np.uint32(threshold) else zero)


@kernel
def add(a: ndarray, b: ndarray, total: ndarray) -> None:
    for i in range(a.size):
        total.flat[i] = a.flat[i] + b.flat[i]


@kernel
def multiply(a: ndarray, b: ndarray, product: ndarray) -> None:
    for i in range(a.size):
        product.flat[i] = a.flat[i] * b.flat[i]
