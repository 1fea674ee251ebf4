"""Attention that keeps only a tile of the scores, in shared memory (Dao et al., 2022).

A block takes TILE queries of a head through the keys, or for the keys' gradients some keys through the queries. Each
product is one of `cuda.tiles`, and no sum needs an atomic addition.
"""

import math

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import CELLS, THREADS, TILE, all_blocks, barrier, block, inlined, thread, twin_of
from jitnet.cuda.tiles import own_corner, strided_tile
from jitnet.kernels import attention as cpu
from jitnet.kernels.attention import FACTOR, LARGEST, TOTAL, Heads, K, Q, V, Y

bias_start, row_start = (on_gpu(each, np.dtype(np.int64)) for each in (cpu.bias_start, cpu.row_start))
dropout_key, is_kept = (on_gpu(each, np.dtype(np.float32)) for each in (cpu.dropout_key, cpu.is_kept))

# A *place* is a tile of the scores: its head, its first query and their count, and its first key and their count.


@inlined
def _place(heads: Heads, scores: ndarray, head: int, query: int, key: int) -> tuple:
    return head, query, min(TILE, heads.queries - query), key, min(scores.shape[1] - 1, heads.keys - key)


@inlined
def _keys_seen(heads: Heads, first_query: int) -> int:
    return min(heads.keys, first_query + TILE) if heads.is_causal else heads.keys


@inlined
def _rows(heads: Heads, x: ndarray, operand: int, head: int, first: int) -> tuple:
    """Some rows of a head: their array, where the first begins, and their pitch."""
    return x, row_start(heads, operand, head, first), heads.pitches[operand]


@inlined
def _compare_rows(shared: tuple, place: tuple, of_queries: tuple, of_keys: tuple, width: int) -> None:
    """The dot products of the queries' rows with the keys' rows."""
    (x, left, x_pitch), (y, right, y_pitch) = of_queries, of_keys
    strided_tile(shared, x, (left, place[2], x_pitch, 1), y, (right, place[4], y_pitch, 1), width)


@inlined
def _score(heads: Heads, bias: ndarray, product: float, head: int, query: int, key: int) -> float:
    added, hidden = bias.dtype.type(0), bias.dtype.type(-math.inf)
    if len(heads.bias_starts):
        added = bias.flat[bias_start(heads, head, query) + key]
    return hidden if added == hidden or (heads.is_causal and key > query) else added + heads.scale * product


@inlined
def _kept(heads: Heads, seeds: ndarray, head: int, query: int, key: int) -> float:
    if heads.threshold and not is_kept(dropout_key(seeds.flat[head]), query, key, heads.queries, heads.threshold):
        return seeds.dtype.type(0)
    return heads.kept_scale


@inlined
def _add_weighted(
    shared: tuple, left: tuple, depth: int, source: tuple, width: int, target: tuple, is_first: bool, rescales: bool
) -> None:
    """Add the tile of scores, read as `left` says, times some rows to others. Each cell stays with one thread."""
    (x, start, x_pitch), (y, to, y_pitch) = source, target
    (sums, scores, columns), (i, j), zero = (shared[1], shared[4], shared[5]), own_corner(), y.dtype.type(0)
    for c in range(0, width, TILE):
        strided_tile(shared, scores, left, x, (start + c, width - c, 1, x_pitch), depth)
        for p in range(CELLS):
            for q in range(CELLS):
                if i + p < left[1] and c + j + q < width:
                    at = to + (i + p) * y_pitch + c + j + q
                    before = zero if is_first else y.flat[at]
                    y.flat[at] = (before * columns[FACTOR, i + p] if rescales else before) + sums[p, q]


@inlined
def _running_softmax(heads: Heads, seeds: ndarray, place: tuple, scores: ndarray, columns: ndarray) -> None:
    """Turn the scores into weights. The earlier keys' sums count FACTOR times, so that all add up to one so far."""
    (head, query, queries, key, keys), real = place, scores.dtype.type
    for i in range(thread(), queries, THREADS):
        before = most = columns[LARGEST, i] if key else heads.lowest
        for j in range(keys):
            most = scores[i, j] if scores[i, j] > most else most
        total = earlier = columns[TOTAL, i] * math.exp(before - most) if key else real(0)
        for j in range(keys):
            scores[i, j] = math.exp(scores[i, j] - most)
            total += scores[i, j]
        inverse = real(1) / total if total else total
        for j in range(keys):
            scores[i, j] *= inverse * _kept(heads, seeds, head, query + i, key + j)
        columns[LARGEST, i], columns[TOTAL, i], columns[FACTOR, i] = most, total, earlier * inverse


@twin_of(cpu.attend)
def attend(
    with_scores: tuple, here: ndarray, by_heads: int, tile: int, heads: Heads, q: ndarray, k: ndarray, v: ndarray,
    bias: ndarray, seeds: ndarray, room: tuple, normalizers: ndarray, y: ndarray,
) -> None:  # fmt: skip
    (_, sums, _, _, scores, columns, _), (i, j) = with_scores, own_corner()
    tiles, pitch = -(-heads.queries // TILE), scores.shape[1]
    for item in range(block(), len(q) * heads.each_sample * tiles, all_blocks()):
        head, query = item // tiles, item % tiles * TILE
        row, queries = head * heads.queries + query, min(TILE, heads.queries - query)
        for key in range(0, _keys_seen(heads, query), pitch - 1):
            place = _place(heads, scores, head, query, key)
            _compare_rows(
                with_scores, place, _rows(heads, q, Q, head, query), _rows(heads, k, K, head, key), heads.width
            )
            for p in range(CELLS):
                for r in range(CELLS):
                    if i + p < queries and j + r < place[4]:
                        scores[i + p, j + r] = _score(heads, bias, sums[p, r], head, query + i + p, key + j + r)
            barrier()
            _running_softmax(heads, seeds, place, scores, columns)
            barrier()
            left, values, results = (
                (0, queries, pitch, 1),
                _rows(heads, v, V, head, key),
                _rows(heads, y, Y, head, query),
            )
            _add_weighted(with_scores, left, place[4], values, heads.value_width, results, key == 0, True)
        for own in range(thread(), queries, THREADS):
            total = columns[TOTAL, own]
            normalizers.flat[2 * (row + own)] = columns[LARGEST, own]
            normalizers.flat[2 * (row + own) + 1] = y.dtype.type(1) / total if total else total


@inlined
def _weights(shared: tuple, heads: Heads, given: tuple, place: tuple) -> None:
    """Each thread keeps its own from before dropout. The tile of scores gets them as they are after it."""
    (_, sums, _, _, scores, columns, weights), (q, k, _, bias, seeds, normalizers, y, dy) = shared, given
    (head, query, queries, key, keys), (i, j) = place, own_corner()
    row, width = head * heads.queries + query, heads.value_width
    _compare_rows(shared, place, _rows(heads, q, Q, head, query), _rows(heads, k, K, head, key), heads.width)
    for own in range(thread(), queries, THREADS):
        mean = y.dtype.type(0)  # of the weights' gradients, weighted
        start = row_start(heads, Y, head, query + own)
        for d in range(start, start + width):
            mean += y.flat[d] * dy.flat[d]
        columns[FACTOR, own] = mean
    # One long loop would not be unrolled, and its arrays would leave the registers.
    for p in range(CELLS):
        for r in range(CELLS):
            if i + p < queries and j + r < keys:
                scores[i + p, j + r] = _score(heads, bias, sums[p, r], head, query + i + p, key + j + r)
    for p in range(i, min(i + CELLS, queries)):
        largest, inverse = normalizers.flat[2 * (row + p)], normalizers.flat[2 * (row + p) + 1]
        for r in range(j, min(j + CELLS, keys)):
            scores[p, r] = math.exp(scores[p, r] - largest) * inverse
    for p in range(CELLS):
        for r in range(CELLS):
            if i + p < queries and j + r < keys:
                weights[p, r] = scores[i + p, j + r]
                scores[i + p, j + r] *= _kept(heads, seeds, head, query + i + p, key + j + r)
    barrier()


@inlined
def _slopes(shared: tuple, heads: Heads, given: tuple, place: tuple) -> None:
    """After `_weights`, the tile gets the gradients of the products of the queries and the keys."""
    (_, sums, _, _, scores, columns, weights), (_, _, v, _, seeds, _, _, dy) = shared, given
    (head, query, queries, key, keys), (i, j) = place, own_corner()
    _compare_rows(shared, place, _rows(heads, dy, Y, head, query), _rows(heads, v, V, head, key), heads.value_width)
    for p in range(CELLS):
        for r in range(CELLS):
            if i + p < queries and j + r < keys:
                own = sums[p, r] * _kept(heads, seeds, head, query + i + p, key + j + r) - columns[FACTOR, i + p]
                scores[i + p, j + r] = weights[p, r] * own * heads.scale if weights[p, r] else weights[p, r]
    barrier()


@twin_of(cpu.attend_backward)
def attend_backward(
    with_scores: tuple, here: ndarray, by_heads: int, tile: int, heads: Heads, q: ndarray, k: ndarray, v: ndarray,
    bias: ndarray, seeds: ndarray, room: tuple, normalizers: ndarray, y: ndarray, dy: ndarray, dq: ndarray,
    dk: ndarray, dv: ndarray,
) -> None:  # fmt: skip
    """A head has an item for each tile of its queries, and then one for each tile of its keys."""
    given, scores = (q, k, v, bias, seeds, normalizers, y, dy), with_scores[4]
    pitch, query_tiles = scores.shape[1], -(-heads.queries // TILE)
    tiles = query_tiles - -heads.keys // (pitch - 1)
    for item in range(block(), len(q) * heads.each_sample * tiles, all_blocks()):
        head, own = divmod(item, tiles)
        is_of_queries, first_key = own < query_tiles, (own - query_tiles) * (pitch - 1)
        others = -(-_keys_seen(heads, own * TILE) // (pitch - 1)) if is_of_queries else query_tiles
        # Earlier queries do not see these keys. One tile is always taken, which writes the zeros.
        first = min(first_key // TILE, others - 1) if heads.is_causal and not is_of_queries else 0
        for other in range(first, others):
            query, key = (own * TILE, other * (pitch - 1)) if is_of_queries else (other * TILE, first_key)
            place, is_first = _place(heads, scores, head, query, key), other == first
            by_queries, by_keys = (0, place[2], pitch, 1), (0, place[4], 1, pitch)
            _weights(with_scores, heads, given, place)
            if not is_of_queries:
                source, target = _rows(heads, dy, Y, head, query), _rows(heads, dv, V, head, key)
                _add_weighted(with_scores, by_keys, place[2], source, heads.value_width, target, is_first, False)
            _slopes(with_scores, heads, given, place)
            source = _rows(heads, k, K, head, key) if is_of_queries else _rows(heads, q, Q, head, query)
            target = _rows(heads, dq, Q, head, query) if is_of_queries else _rows(heads, dk, K, head, key)
            left, depth = (by_queries, place[4]) if is_of_queries else (by_keys, place[2])
            _add_weighted(with_scores, left, depth, source, heads.width, target, is_first, False)
