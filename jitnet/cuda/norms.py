"""Batch norm and layer norm. Batch moments are plain sums, which float64 keeps accurate and atomics can add up."""

import math

import numpy as np
from numpy import ndarray

from jitnet.cuda.losses import PARTIAL_SUMS
from jitnet.cuda.rows import leads, own_cells, places, team_for, team_sum
from jitnet.cuda.runtime import add_at, all_threads, first_item, helper, twin_of
from jitnet.kernels import layer_norm as cpu_layer_norm
from jitnet.kernels import norms as cpu
from jitnet.kernels.norms import (
    CENTER,
    CENTER_ERROR,
    COUNT,
    DX_SHIFT,
    DX_SLOPE,
    INVERSE_STD,
    MEAN,
    SCALE,
    SHARE,
    SHIFT,
    SQUARES,
)

_fill_column = helper(cpu.fill_column)


@twin_of(cpu.add_moments)
def add_moments(x: ndarray, lengths: ndarray, width: int, sums: ndarray, moments: ndarray) -> None:
    channels = len(moments) // 3
    for first in range(first_item(), min(x.size, PARTIAL_SUMS * channels), all_threads()):
        count = total = squares = 0.0
        for i in range(first, x.size, PARTIAL_SUMS * channels):
            if not lengths.shape[1] or i % x.shape[1] < lengths[i // x.shape[1], 0] * width:
                value = np.float64(x.flat[i])
                count = count + 1
                total = total + value
                squares = squares + value * value
        add_at(moments, COUNT * channels + first % channels, count)
        add_at(moments, MEAN * channels + first % channels, total)
        add_at(moments, SQUARES * channels + first % channels, squares)


@twin_of(cpu.use_batch_statistics)
def use_batch_statistics(
    here: ndarray, shard_moments: ndarray, parameters: tuple, eps: float, momentum: float, table: ndarray
) -> None:
    channels = table.shape[1]
    for c in range(first_item(), channels, all_threads()):
        count = shard_moments[0, COUNT * channels + c]
        mean = shard_moments[0, MEAN * channels + c] / count
        squares = max(shard_moments[0, SQUARES * channels + c] - count * mean * mean, 0.0)
        _fill_column(table, c, (count, mean, squares), parameters, eps, momentum)


@twin_of(cpu.scale_channels)
def scale_channels(x: ndarray, table: ndarray, floor: float, y: ndarray) -> None:
    for i in range(first_item(), x.size, all_threads()):
        c = i % table.shape[1]
        value = (x.flat[i] - table[CENTER, c]) * table[SCALE, c] + table[SHIFT, c]
        y.flat[i] = floor if value < floor else value


@helper
def _gradient_at(x: ndarray, dy: ndarray, table: ndarray, floor: float, i: int) -> float:
    c = i % table.shape[1]
    value = (x.flat[i] - table[CENTER, c]) * table[SCALE, c] + table[SHIFT, c]
    return x.dtype.type(0) if value <= floor else dy.flat[i]


@twin_of(cpu.add_gradient_moments)
def add_gradient_moments(x: ndarray, dy: ndarray, table: ndarray, floor: float, sums: ndarray) -> None:
    channels = table.shape[1]
    for start in range(first_item(), min(x.size, PARTIAL_SUMS * channels), all_threads()):
        first = second = x.dtype.type(0)
        for i in range(start, x.size, PARTIAL_SUMS * channels):
            gradient = _gradient_at(x, dy, table, floor, i)
            first += gradient
            second += gradient * (x.flat[i] - table[CENTER, start % channels])
        add_at(sums, (0, start % channels), first)
        add_at(sums, (1, start % channels), second)


@twin_of(cpu.finish_gradient_moments)
def finish_gradient_moments(
    here: ndarray, shard_sums: ndarray, table: ndarray, dweight: ndarray, dbias: ndarray
) -> None:
    for c in range(first_item(), table.shape[1], all_threads()):
        first, share = shard_sums[0, c], table[SHARE, c] * table[SCALE, c]
        second = (shard_sums[0, table.shape[1] + c] - first * table[CENTER_ERROR, c]) * table[INVERSE_STD, c]
        dbias[c] += first
        dweight[c] += second
        if table[SHARE, c]:
            table[DX_SLOPE, c] = -share * second * table[INVERSE_STD, c]
            table[DX_SHIFT, c] = -share * first - table[DX_SLOPE, c] * table[CENTER_ERROR, c]


@twin_of(cpu.batch_norm_gradient)
def batch_norm_gradient(x: ndarray, dy: ndarray, table: ndarray, floor: float, dx: ndarray) -> None:
    for i in range(first_item(), x.size, all_threads()):
        c, gradient = i % table.shape[1], _gradient_at(x, dy, table, floor, i)
        dx.flat[i] = (
            gradient * table[SCALE, c] + (x.flat[i] - table[CENTER, c]) * table[DX_SLOPE, c] + table[DX_SHIFT, c]
        )


@twin_of(cpu_layer_norm.layer_norm)
def layer_norm(
    x: ndarray, weight: ndarray, bias: ndarray, eps: float, normal: ndarray, inverse_std: ndarray, y: ndarray
) -> None:
    rows, width, real, team = inverse_std.size, len(weight), x.dtype.type, team_for(len(weight))
    for place in range(first_item(), places(rows, team), all_threads()):
        row, start, stop = own_cells(place, rows, width, team)
        origin, total, squares = x.flat[row * width], real(0), real(0)
        for i in range(start, stop, team):
            total += x.flat[i] - origin
        mean = team_sum(total, x, team) / real(width)
        for i in range(start, stop, team):
            normal.flat[i] = x.flat[i] - origin - mean
            squares += normal.flat[i] * normal.flat[i]
        scale = real(1) / math.sqrt(team_sum(squares, x, team) / real(width) + eps)
        if leads(place, rows, team):
            inverse_std.flat[row] = scale
        for i in range(start, stop, team):
            normal.flat[i] *= scale
            y.flat[i] = normal.flat[i] * weight[i - row * width] + bias[i - row * width]


@twin_of(cpu_layer_norm.layer_norm_gradient)
def layer_norm_gradient(
    normal: ndarray, inverse_std: ndarray, weight: ndarray, dy: ndarray, dx: ndarray, dweight: ndarray
) -> None:
    rows, width, real, team = inverse_std.size, len(weight), dy.dtype.type, team_for(len(weight))
    for place in range(first_item(), places(rows, team), all_threads()):
        row, start, stop = own_cells(place, rows, width, team)
        total = product = real(0)
        for i in range(start, stop, team):
            add_at(dweight, i - row * width, dy.flat[i] * normal.flat[i])
            dx.flat[i] = dy.flat[i] * weight[i - row * width]
            total += dx.flat[i]
            product += dx.flat[i] * normal.flat[i]
        mean, slope = team_sum(total, dy, team) / real(width), team_sum(product, dy, team) / real(width)
        for i in range(start, stop, team):
            dx.flat[i] = (dx.flat[i] - mean - normal.flat[i] * slope) * inverse_std.flat[row]
