"""Hashes of n-grams, and a linear model on rows of sparse features."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jitnet.core.compile import helper, kernel

LONGEST_NGRAM = 5  # in characters
_BASIS, _PRIME = 0x811C9DC5, 0x01000193  # FNV-1a's, which here takes a code point at a time


class Sparse(NamedTuple):
    """Row i has the `values` at the `columns`, from `starts[i]` up to the next row's start."""

    starts: ndarray
    columns: ndarray
    values: ndarray


@helper
def _mixed(state: int, point: int) -> int:
    return ((state ^ point) * _PRIME) & 0xFFFFFFFF


@kernel
def hash_ngrams(points: ndarray, is_letter: ndarray, starts: ndarray, reach: int, keys: ndarray) -> None:
    """Fills the start of `keys` with (text << 32) + hash, which is odd for words and even for characters.

    Each text begins and ends with a space. Character n-grams begin within its first `reach` code points.
    """
    count = 0
    for text in range(len(starts) - 1):
        end, word, pair, words = starts[text + 1], _BASIS, _BASIS, 0
        for i in range(starts[text], end):
            state = _BASIS
            for j in range(i, min(i + LONGEST_NGRAM, end) if i - starts[text] < reach else i):
                state = _mixed(state, points[j])
                keys[count], count = (text << 32) + (state << 1 & 0xFFFFFFFF), count + 1
            if is_letter[i]:
                word, pair = _mixed(word, points[i]), _mixed(pair, points[i])
            elif i > starts[text] and is_letter[i - 1]:
                keys[count], count = (text << 32) + (word << 1 & 0xFFFFFFFF) + 1, count + 1
                if words:
                    keys[count], count = (text << 32) + (pair << 1 & 0xFFFFFFFF) + 1, count + 1
                word, pair, words = _BASIS, _mixed(word, ord(" ")), words + 1


@helper
def _score(x: Sparse, row: int, weights: ndarray, scores: ndarray, to: int) -> None:
    outputs = weights.shape[1]
    for c in range(outputs):
        scores.flat[to + c] = 0
    for entry in range(x.starts[row], x.starts[row + 1]):
        value, first = x.values[entry], x.columns[entry] * outputs
        for c in range(outputs):
            scores.flat[to + c] += value * weights.flat[first + c]


@kernel
def score_rows(x: Sparse, rows: ndarray, weights: ndarray, scores: ndarray) -> None:
    for i in range(len(rows)):
        _score(x, rows[i], weights, scores, i * weights.shape[1])


@kernel
def descend(
    x: Sparse, rows: ndarray, targets: ndarray, is_hinge: int, penalty: float, duals: ndarray, steps: ndarray,
    weights: ndarray,
) -> None:  # fmt: skip
    """One pass of dual coordinate descent (Hsieh et al., 2008), for all the outputs at once.

    It minimises the squared errors plus `penalty` times the squared weights. With `is_hinge` the targets are ±1, and a
    score beyond its target is no error: a linear support vector machine.
    """
    outputs, zero = weights.shape[1], np.float32(0)
    for row in rows:
        _score(x, row, weights, steps, 0)
        curvature = penalty
        for entry in range(x.starts[row], x.starts[row + 1]):
            curvature += x.values[entry] * x.values[entry]
        for c in range(outputs):
            dual = duals[row, c] + (targets[row, c] - steps[c] - penalty * duals[row, c]) / curvature
            dual = zero if is_hinge and dual * targets[row, c] < 0 else dual
            duals[row, c], steps[c] = dual, dual - duals[row, c]
        for entry in range(x.starts[row], x.starts[row + 1]):
            value, first = x.values[entry], x.columns[entry] * outputs
            for c in range(outputs):
                weights.flat[first + c] += value * steps[c]
