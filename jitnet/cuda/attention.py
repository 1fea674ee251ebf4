"""Attention. A thread takes a query, or for the other gradients a key, and works out each score as it needs it."""

import math

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import all_threads, first_item, helper, twin_of
from jitnet.kernels import attention as cpu
from jitnet.kernels.attention import Heads

bias_start = on_gpu(cpu.bias_start, np.dtype(np.int64))
dropout_key, is_kept = (on_gpu(each, np.dtype(np.float32)) for each in (cpu.dropout_key, cpu.is_kept))


@helper
def _dot(a: ndarray, a_row: int, b: ndarray, b_row: int, width: int) -> float:
    total = a.dtype.type(0)
    for d in range(width):
        total += a.flat[a_row * width + d] * b.flat[b_row * width + d]
    return total


@helper
def _add_row(x: ndarray, row: int, factor: float, width: int, y: ndarray, to: int) -> None:
    for d in range(width):
        y.flat[to * width + d] += factor * x.flat[row * width + d]


@helper
def _clear_row(y: ndarray, row: int, width: int) -> None:
    for d in range(width):
        y.flat[row * width + d] = 0


@helper
def _score(heads: Heads, q: ndarray, k: ndarray, bias: ndarray, head: int, query: int, key: int) -> float:
    added, hidden = q.dtype.type(0), q.dtype.type(-math.inf)
    if len(heads.bias_starts):
        added = bias.flat[bias_start(heads, head, query) + key]
    if added == hidden or (heads.is_causal and key > query):
        return hidden
    return added + heads.scale * _dot(q, head * heads.queries + query, k, head * heads.keys + key, heads.width)


@helper
def _kept(heads: Heads, seeds: ndarray, head: int, query: int, key: int) -> float:
    if heads.threshold and not is_kept(dropout_key(seeds.flat[head]), query, key, heads.queries, heads.threshold):
        return seeds.dtype.type(0)
    return heads.kept_scale


@twin_of(cpu.attend)
def attend(
    here: ndarray, by_heads: int, tile: int, heads: Heads, q: ndarray, k: ndarray, v: ndarray, bias: ndarray,
    seeds: ndarray, room: tuple, normalizers: ndarray, y: ndarray,
) -> None:  # fmt: skip
    real, width = q.dtype.type, heads.value_width
    for row in range(first_item(), q.size // heads.width, all_threads()):
        head, query, largest, total = row // heads.queries, row % heads.queries, heads.lowest, real(0)
        for key in range(heads.keys):
            score = _score(heads, q, k, bias, head, query, key)
            largest = score if score > largest else largest
        _clear_row(y, row, width)
        for key in range(heads.keys):
            weight = math.exp(_score(heads, q, k, bias, head, query, key) - largest)
            total += weight
            if weight:
                _add_row(v, head * heads.keys + key, weight * _kept(heads, seeds, head, query, key), width, y, row)
        inverse = real(1) / total if total else total
        normalizers.flat[2 * row], normalizers.flat[2 * row + 1] = largest, inverse
        for d in range(width):
            y.flat[row * width + d] *= inverse


@helper
def _weight_and_slope(heads: Heads, given: tuple, head: int, query: int, key: int) -> tuple[float, float]:
    """After dropout; and the gradient of the product of the query and the key."""
    q, k, v, bias, seeds, normalizers, y, dy = given
    row, kept = head * heads.queries + query, _kept(heads, seeds, head, query, key)
    weight = math.exp(_score(heads, q, k, bias, head, query, key) - normalizers.flat[2 * row])
    if not weight:
        return weight, weight
    weight *= normalizers.flat[2 * row + 1]
    own = kept * _dot(dy, row, v, head * heads.keys + key, heads.value_width)
    return weight * kept, weight * (own - _dot(dy, row, y, row, heads.value_width)) * heads.scale


@twin_of(cpu.attend_backward)
def attend_backward(
    here: ndarray, by_heads: int, tile: int, heads: Heads, q: ndarray, k: ndarray, v: ndarray, bias: ndarray,
    seeds: ndarray, room: tuple, normalizers: ndarray, y: ndarray, dy: ndarray, dq: ndarray, dk: ndarray, dv: ndarray,
) -> None:  # fmt: skip
    given = q, k, v, bias, seeds, normalizers, y, dy
    for row in range(first_item(), q.size // heads.width, all_threads()):
        head = row // heads.queries
        _clear_row(dq, row, heads.width)
        for key in range(heads.keys):
            slope = _weight_and_slope(heads, given, head, row % heads.queries, key)[1]
            _add_row(k, head * heads.keys + key, slope, heads.width, dq, row)
    for row in range(first_item(), k.size // heads.width, all_threads()):
        head = row // heads.keys
        _clear_row(dk, row, heads.width)
        _clear_row(dv, row, heads.value_width)
        for query in range(heads.queries):
            weight, slope = _weight_and_slope(heads, given, head, query, row % heads.keys)
            _add_row(q, head * heads.queries + query, slope, heads.width, dk, row)
            _add_row(dy, head * heads.queries + query, weight, heads.value_width, dv, row)
