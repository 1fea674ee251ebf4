"""Kernels that treat each value by itself: activations, dropout and noise."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.core.compile import portable_family, portable_kernel
from jitnet.core.entry import Here
from jitnet.formulas.random import random_bits, stream_key, uniform_at
from jitnet.kernels.portable import first_sample, own_cells, own_samples, own_values, step_of


@portable_family
def activate(function: Callable[..., Any]) -> Callable[..., None]:
    def activate(x: ndarray, y: ndarray, options: tuple) -> None:
        for i in own_cells(x.size):
            y.flat[i] = function(x.flat[i], *options)

    return activate


@portable_family
def activate_with_slope(function: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., None]:
    def activate_with_slope(x: ndarray, slope: ndarray, y: ndarray) -> None:
        for i in own_cells(x.size):
            y.flat[i], slope.flat[i] = function(x.flat[i]), derivative(x.flat[i])

    return activate_with_slope


@portable_family
def chain_one(function: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., None]:
    """For a derivative that reads the input or the output. The function tells one nameless derivative from another."""

    def chain_one(value: ndarray, dy: ndarray, dx: ndarray, options: tuple) -> None:
        for i in own_cells(dy.size):
            # Zero wins on either side: an unused value may be NaN, and a root after ReLU has an infinite slope at 0.
            slope = derivative(value.flat[i], *options)
            product = dy.flat[i] * slope if slope else slope
            dx.flat[i] = product if dy.flat[i] else dy.flat[i]

    return chain_one


@portable_family
def chain_two(function: Callable[..., Any], derivative: Callable[..., Any]) -> Callable[..., None]:
    def chain_two(x: ndarray, y: ndarray, dy: ndarray, dx: ndarray, options: tuple) -> None:
        for i in own_cells(dy.size):
            slope = dy.flat[i] * derivative(x.flat[i], y.flat[i], *options)
            dx.flat[i] = slope if dy.flat[i] else dy.flat[i]

    return chain_two


@portable_kernel
def dropout(here: Here, state: ndarray, stream: int, threshold: int, scale: float, x: ndarray, y: ndarray) -> None:
    """Zero the values whose 32 random bits are below `threshold`, and scale the rest. It is its own adjoint."""
    zero = x.dtype.type(0)
    for sample in own_samples(len(x)):
        key = stream_key(state[0] + step_of(here), stream, first_sample(here) + sample)
        for i in own_values(x.shape[1]):
            y[sample, i] = x[sample, i] * (scale if random_bits(key, i) >= np.uint32(threshold) else zero)


@portable_kernel
def draw_uniform(here: Here, state: ndarray, stream: int, y: ndarray) -> None:
    for sample in own_samples(len(y)):
        key = stream_key(state[0] + step_of(here), stream, first_sample(here) + sample)
        for i in own_values(y.shape[1]):
            y[sample, i] = uniform_at(key, i)
