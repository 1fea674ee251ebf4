"""Attention that never keeps the scores: a panel of queries meets a block of keys at a time (Dao et al., 2022).

A block has a row for each key and a lane for each query. So softmax sums down its columns, and the block is already the
packed right operand of the next product. Keys and values are read where they lie.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jitnet.core.compile import helper, kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.formulas.random import random_bits, stream_key
from jitnet.kernels.copies import copy_transposed
from jitnet.kernels.portable import own_cells
from jitnet.kernels.routine import call_routine
from jitnet.kernels.sums import row_dot
from jitnet.kernels.tiles.base import ACCUMULATE
from jitnet.kernels.tiles.float import pack_floats
from jitnet.kernels.vector import (
    fetch_line,
    lanes,
    load,
    load_first,
    splat,
    store,
    store_first,
    where_greater,
)
from jitnet.kernels.vector_math import exp_of_lanes

KEYS = 96  # in a block, which then stays in the first-level cache
# Rows of the scratch array `columns`, with a lane for each query
LARGEST, TOTAL, FACTOR = range(3)
Q, K, V, Y = range(4)  # the operands and the result. Each one's gradient has the same layout.


class Heads(NamedTuple):
    """A head has matrices of (queries, width), (keys, width) and (keys, value_width)."""

    each_sample: int
    queries: int
    keys: int
    width: int
    value_width: int
    is_causal: int
    scale: float
    bias_starts: ndarray  # for each head, or empty if there is no bias
    bias_strides: tuple  # between samples and between queries
    threshold: int  # a weight whose 32 random bits are below it is dropped
    kept_scale: float
    lowest: float  # of the finite numbers
    starts: ndarray  # (4, each_sample): where each head of Q, K, V and Y begins in its sample
    periods: tuple  # for each of the four, from one sample to the next
    pitches: tuple  # and from one row to the next
    multiples: ndarray  # offsets for the tile: rows of the multiples of 1, K's pitch, V's pitch and a panel's width


_CELLS, _BY_KEY, _BY_VALUE, _BY_PANEL = range(4)


@helper
def row_start(heads: Heads, operand: int, head: int, row: int) -> int:
    """`head` counts through all the samples."""
    first = head // heads.each_sample * heads.periods[operand] + heads.starts[operand, head % heads.each_sample]
    return first + row * heads.pitches[operand]


@helper
def dropout_key(seed: float) -> int:
    """From a head's draw of `uniform_at`."""
    return stream_key(int(seed * np.float32(2.0**24)), 0, 0)


@helper
def is_kept(key: int, query: int, position: int, queries: int, threshold: int) -> bool:
    return random_bits(key, position * queries + query) >= np.uint32(threshold)


@helper
def bias_start(heads: Heads, head: int, query: int) -> int:
    """`head` counts through all the samples."""
    own = head // heads.each_sample * heads.bias_strides[0] + heads.bias_starts[head % heads.each_sample]
    return own + query * heads.bias_strides[1]


@helper
def _multiply(
    tile: int, heads: Heads, a: ndarray, start: int, tables: tuple, b: ndarray, panel: int, c: ndarray, to: int,
    sizes: tuple, flags: int,
) -> None:  # fmt: skip
    """`tables` name the strides of A's rows, A's depth and C's rows. `sizes` are the rows, the depth and the width."""
    offsets, row = heads.multiples, heads.multiples.shape[1]
    places = (
        (a, start), (offsets, tables[0] * row), (offsets, tables[1] * row), (b, panel * b.shape[1] * b.shape[2]),
        (c, 0), (c, to), (offsets, tables[2] * row),
    )  # fmt: skip
    call_routine(tile, places, (sizes[0], sizes[1], sizes[2], flags))


@helper
def _keys_seen(heads: Heads, bias: ndarray, head: int, last_query: int) -> int:
    """Those after the last that any query of the panel may see are skipped."""
    keys = min(heads.keys, last_query + 1) if heads.is_causal else heads.keys
    if len(heads.bias_starts) and heads.bias_strides[1] == 0:
        start = bias_start(heads, head, 0)
        while keys and bias.flat[start + keys - 1] == -math.inf:
            keys -= 1
    return keys


@helper
def _scale_all(x: ndarray, cells: int, factor: float) -> None:
    for i in range(0, cells, lanes(x)):
        store(x, i, load(x, i) * factor)


@helper
def _scale_columns(x: ndarray, rows: int, used: int, columns: ndarray, row: int) -> None:
    panel = x.shape[2]
    for c in range(0, used, lanes(x)):
        factor = load(columns, row * panel + c)
        for i in range(c, rows * panel, panel):
            store(x, i, load(x, i) * factor)


@helper
def _unpack(packed: ndarray, depth: int, count: int, y: ndarray, to: int, pitch: int) -> None:
    """The first `count` columns of a panel become rows of y, which are `pitch` apart."""
    copy_transposed(packed, 0, packed.shape[2], depth, count, y, to, pitch)


@helper
def _score(
    tile: int, heads: Heads, k: ndarray, k_start: int, bias: ndarray, head: int, place: tuple, queries: ndarray,
    scores: ndarray, spare: ndarray,
) -> None:  # fmt: skip
    """`place` is the first query, their count, the columns in use, the first key and their count."""
    (query, count, used, key, keys), panel, width = place, scores.shape[2], heads.width
    start, tables = k_start + key * heads.pitches[K], (_BY_KEY, _CELLS, _BY_PANEL)
    _multiply(tile, heads, k, start, tables, queries, 0, scores, 0, (keys, width, used), 0)
    hidden = splat(scores, -math.inf)
    if len(heads.bias_starts) and heads.bias_strides[1]:
        pack_floats(bias, bias_start(heads, head, query) + key, (1, heads.bias_strides[1]), keys, count, spare, 0)
        for i in range(keys * panel):
            added = spare.flat[i]
            scores.flat[i] = added if added == -math.inf else added + scores.flat[i]
    elif len(heads.bias_starts):
        start = bias_start(heads, head, 0) + key
        for j in range(keys):
            added = bias.flat[start + j]
            if added:
                for i in range(j * panel, j * panel + used, lanes(scores)):
                    store(scores, i, hidden if added == -math.inf else load(scores, i) + added)
    if heads.is_causal:
        for j in range(max(0, query - key + 1), keys):
            for c in range(0, key + j - query, lanes(scores)):
                store_first(scores, j * panel + c, hidden, key + j - query - c)


@helper
def _exponentiate(scores: ndarray, keys: int, used: int, columns: ndarray, adds_up: bool) -> None:
    """Less each column's LARGEST. With `adds_up`, the results are added to its TOTAL."""
    panel = scores.shape[2]
    for c in range(0, used, lanes(scores)):
        largest, part = load(columns, LARGEST * panel + c), splat(scores, 0)
        for i in range(c, keys * panel, panel):
            weight = exp_of_lanes(load(scores, i) - largest)
            store(scores, i, weight)
            part += weight
        if adds_up:
            store(columns, TOTAL * panel + c, load(columns, TOTAL * panel + c) + part)


@helper
def _drop(heads: Heads, seed: float, place: tuple, block: ndarray) -> None:
    (query, _, used, first, keys), key, zero = place, dropout_key(seed), block.dtype.type(0)
    for j in range(keys):
        row = j * block.shape[2]
        for i in range(used):
            factor = heads.kept_scale if is_kept(key, query + i, first + j, heads.queries, heads.threshold) else zero
            block.flat[row + i] *= factor


@helper
def _attend_panel(
    tile: int, heads: Heads, operands: tuple, starts: tuple, bias: ndarray, seed: float, head: int, place: tuple,
    room: tuple,
) -> None:  # fmt: skip
    """Leaves the result in the `sums` of the room, and the normalizers in its `columns`.

    `starts` say where the panel's queries, and the head's keys and values, begin in the three `operands`. `place` is
    the first query, their count, and the number of keys.
    """
    (q, k, v), (query, count, seen), (queries, sums, scores, spare, columns) = operands, place, room
    panel, step, real = scores.shape[2], lanes(q), q.dtype.type
    used = -(-count // step) * step
    pack_floats(q, starts[0], (1, heads.pitches[Q]), heads.width, count, queries, 0)
    _scale_all(queries, queries.size, heads.scale)
    for i in range(0, sums.size, step):
        store(sums, i, splat(sums, 0))
    for i in range(used):
        columns[LARGEST, i], columns[TOTAL, i] = heads.lowest, 0
    for key in range(0, seen, KEYS):
        keys = min(KEYS, seen - key)
        block = query, count, used, key, keys
        _score(tile, heads, k, starts[1], bias, head, block, queries, scores, spare)
        for c in range(0, used, step):
            before = most = load(columns, LARGEST * panel + c)
            for i in range(c, keys * panel, panel):
                most = where_greater(load(scores, i), most, load(scores, i), most)
            store(columns, LARGEST * panel + c, most)
            if key:  # what has been summed so far was relative to a smaller maximum
                store(columns, FACTOR * panel + c, exp_of_lanes(before - most))
                store(columns, TOTAL * panel + c, load(columns, TOTAL * panel + c) * load(columns, FACTOR * panel + c))
        if key:
            _scale_columns(sums, heads.value_width, used, columns, FACTOR)
        _exponentiate(scores, keys, used, columns, True)
        if heads.threshold:
            _drop(heads, seed, block, scores)
        start, sizes = starts[2] + key * heads.pitches[V], (heads.value_width, keys, used)
        _multiply(tile, heads, v, start, (_CELLS, _BY_VALUE, _BY_PANEL), scores, 0, sums, 0, sizes, ACCUMULATE)
    for i in range(count):
        columns[TOTAL, i] = real(1) / columns[TOTAL, i] if columns[TOTAL, i] else real(0)
    _scale_columns(sums, heads.value_width, used, columns, TOTAL)


@kernel
def attend(
    here: Here, by_heads: int, tile: int, heads: Heads, q: ndarray, k: ndarray, v: ndarray, bias: ndarray,
    seeds: ndarray, room: tuple, normalizers: ndarray, y: ndarray,
) -> None:  # fmt: skip
    """`normalizers` gets each query's largest score and then the inverse of its sum, which is zero if it sees no key.

    With `by_heads`, the items are the heads of the whole batch.
    """
    _, sums, _, _, columns = room
    panel, total = sums.shape[2], len(q) * heads.each_sample
    for head in range(here.start if by_heads else 0, min(here.stop, total) if by_heads else total):
        seed = seeds.flat[head if heads.threshold else 0]
        for query in range(0, heads.queries, panel):
            count, row = min(panel, heads.queries - query), head * heads.queries + query
            starts = row_start(heads, Q, head, query), row_start(heads, K, head, 0), row_start(heads, V, head, 0)
            place = query, count, _keys_seen(heads, bias, head, query + count - 1)
            _attend_panel(tile, heads, (q, k, v), starts, bias, seed, head, place, room)
            for i in range(count):
                normalizers.flat[2 * (row + i)] = columns[LARGEST, i]
                normalizers.flat[2 * (row + i) + 1] = columns[TOTAL, i]
            _unpack(sums, heads.value_width, count, y, row_start(heads, Y, head, query), heads.pitches[Y])


@kernel
def attend_packed(
    here: Here, bands: int, tile: int, heads: Heads, qkv: ndarray, offsets: ndarray, own: ndarray, room: tuple,
    y: ndarray,
) -> None:  # fmt: skip
    """The rows are the tokens of many sequences, and `offsets` has each one's position in its own.

    A row of `qkv` has the queries of all the heads, then the keys and the values. The rows fall into equal bands, and
    an item is one head of the sequences that begin in one band. `own` is scratch for one head of one sequence.
    """
    count, width, pitch, panel, first = heads.each_sample, heads.width, qkv.shape[1], room[1].shape[2], 0
    for end in range(1, len(qkv) + 1):
        if end < len(qkv) and offsets.flat[end]:
            continue
        item, length = first * bands // len(qkv) * count, end - first
        for head in range(max(here.start - item, 0), min(here.stop - item, count)):
            for row in range(length):  # as they lie, the rows would compete for a few places in the cache
                for part in range(3):
                    source = (first + row) * pitch + part * y.shape[1] + head * width
                    for i in range(0, width, lanes(qkv)):
                        fetch_line(qkv, source + width + i)  # the next head's, which the processor would not foresee
                        values = load_first(qkv, source + i, width - i)
                        store_first(own, (part * length + row) * width + i, values, width - i)
            for query in range(0, length, panel):
                rows, starts = min(panel, length - query), (query * width, length * width, 2 * length * width)
                _attend_panel(tile, heads, (own, own, own), starts, qkv, heads.scale, 0, (0, rows, length), room)
                _unpack(room[1], width, rows, y, (first + query) * y.shape[1] + head * width, y.shape[1])
        first = end


@helper
def _pack_rows(x: ndarray, start: int, pitch: int, count: int, width: int, packed: ndarray) -> None:
    panel = packed.shape[2]
    for c in range(0, width, panel):
        pack_floats(x, start + c, (pitch, 1), count, min(panel, width - c), packed, c * panel)


@helper
def _fetch_rows(x: ndarray, start: int, pitch: int, count: int, width: int) -> None:
    """The processor does not foresee reads of short rows that lie far apart."""
    for row in range(start, start + count * pitch if pitch > width else 0, pitch):
        for c in range(0, width, 16):
            fetch_line(x, row + c)


@helper
def _clear_rows(x: ndarray, start: int, pitch: int, count: int, width: int) -> None:
    for row in range(start, start + count * pitch, pitch):
        for c in range(0, width, lanes(x)):
            store_first(x, row + c, splat(x, 0), width - c)


@helper
def _add_to_keys(
    tile: int, heads: Heads, block: ndarray, place: tuple, packed: ndarray, width: int, table: int, gradient: ndarray,
    start: int,
) -> None:  # fmt: skip
    (_, count, _, _, keys), panel, tables = place, packed.shape[2], (_BY_PANEL, _CELLS, table)
    for c in range(0, width, panel):
        sizes = keys, count, min(panel, width - c)
        _multiply(tile, heads, block, 0, tables, packed, c // panel, gradient, start + c, sizes, ACCUMULATE)


@kernel
def attend_backward(
    here: Here, by_heads: int, tile: int, heads: Heads, q: ndarray, k: ndarray, v: ndarray, bias: ndarray,
    seeds: ndarray, room: tuple, normalizers: ndarray, y: ndarray, dy: ndarray, dq: ndarray, dk: ndarray, dv: ndarray,
) -> None:  # fmt: skip
    """The weights are worked out again, a block at a time."""
    queries, dy_columns, weights, slopes, columns, sums, query_rows, dy_rows = room
    panel, step, width, value_width = weights.shape[2], lanes(q), heads.width, heads.value_width
    total, (q_pitch, k_pitch, v_pitch, y_pitch) = len(q) * heads.each_sample, heads.pitches
    for head in range(here.start if by_heads else 0, min(here.stop, total) if by_heads else total):
        k_start, v_start = row_start(heads, K, head, 0), row_start(heads, V, head, 0)
        _fetch_rows(k, k_start, k_pitch, heads.keys, width)
        _fetch_rows(v, v_start, v_pitch, heads.keys, value_width)
        _clear_rows(dk, k_start, k_pitch, heads.keys, width)
        _clear_rows(dv, v_start, v_pitch, heads.keys, value_width)
        for query in range(0, heads.queries, panel):
            count, row = min(panel, heads.queries - query), head * heads.queries + query
            used, seen = -(-count // step) * step, _keys_seen(heads, bias, head, query + count - 1)
            q_start, y_start = row_start(heads, Q, head, query), row_start(heads, Y, head, query)
            _fetch_rows(q, q_start + panel * q_pitch, q_pitch, panel, width)
            _fetch_rows(y, y_start + panel * y_pitch, y_pitch, panel, value_width)
            pack_floats(q, q_start, (1, q_pitch), width, count, queries, 0)
            _scale_all(queries, queries.size, heads.scale)
            pack_floats(dy, y_start, (1, y_pitch), value_width, count, dy_columns, 0)
            _pack_rows(q, q_start, q_pitch, count, width, query_rows)
            _pack_rows(dy, y_start, y_pitch, count, value_width, dy_rows)
            for i in range(0, sums.size, step):
                store(sums, i, splat(sums, 0))
            for i in range(count):
                at = y_start + i * y_pitch
                columns[FACTOR, i] = row_dot(y, at, dy, at, value_width)  # the weighted mean of the weights' gradients
                columns[LARGEST, i] = normalizers.flat[2 * (row + i)]
                columns[TOTAL, i] = normalizers.flat[2 * (row + i) + 1]
            for key in range(0, seen, KEYS):
                keys, first_key, first_value = min(KEYS, seen - key), k_start + key * k_pitch, v_start + key * v_pitch
                place = query, count, used, key, keys
                _score(tile, heads, k, k_start, bias, head, place, queries, weights, slopes)
                _exponentiate(weights, keys, used, columns, False)
                tables, sizes = (_BY_VALUE, _CELLS, _BY_PANEL), (keys, value_width, used)
                _multiply(tile, heads, v, first_value, tables, dy_columns, 0, slopes, 0, sizes, 0)
                if heads.threshold:
                    _drop(heads, seeds.flat[head], place, slopes)
                for c in range(0, used, step):
                    inverse, mean = load(columns, TOTAL * panel + c), load(columns, FACTOR * panel + c)
                    for i in range(c, keys * panel, panel):
                        weight = load(weights, i) * inverse
                        store(weights, i, weight)
                        store(slopes, i, weight * (load(slopes, i) - mean) * heads.scale)
                if heads.threshold:
                    _drop(heads, seeds.flat[head], place, weights)
                _add_to_keys(tile, heads, weights, place, dy_rows, value_width, _BY_VALUE, dv, first_value)
                _add_to_keys(tile, heads, slopes, place, query_rows, width, _BY_KEY, dk, first_key)
                tables, sizes = (_CELLS, _BY_KEY, _BY_PANEL), (width, keys, used)
                _multiply(tile, heads, k, first_key, tables, slopes, 0, sums, 0, sizes, ACCUMULATE)
            _unpack(sums, width, count, dq, q_start, q_pitch)


@portable_kernel
def kept_weights(seeds: ndarray, queries: int, keys: int, threshold: int, y: ndarray) -> None:
    """1 for each of the weights that `attend` would not drop."""
    for i in own_cells(y.size):
        key = dropout_key(seeds.flat[i // (queries * keys)])
        y.flat[i] = is_kept(key, i // keys % queries, i % keys, queries, threshold)


@portable_kernel
def remember(x: ndarray, step: ndarray, room: int, width: int, past: ndarray) -> None:
    """Put one step's keys or values, of (heads, width), among the earlier ones, of (heads, room, width)."""
    for i in own_cells(x.size):
        past.flat[(i // width * room + int(step.flat[0])) * width + i % width] = x.flat[i]
