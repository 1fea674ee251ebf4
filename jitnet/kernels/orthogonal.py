"""What lies between the products of Newton and Schulz's iteration, which makes a matrix X nearly orthogonal.

A step is X ← (a I + b G + c G²) X, where G = X Xᵀ. The first also divides X by its norm, the root of G's trace.
"""

import math

from numpy import ndarray

from jitnet.core.compile import kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.portable import own_cells
from jitnet.kernels.updates import APPLY


@portable_kernel
def inverse_norm(gram: ndarray, side: int, eps: float, result: ndarray) -> None:
    for _ in own_cells(1):
        trace = gram.dtype.type(0)
        for i in range(side):
            trace += gram.flat[i * side + i]
        result.flat[0] = gram.dtype.type(1) / max(math.sqrt(trace), eps)


@portable_kernel
def rescale_gram(scale: ndarray, gram: ndarray) -> None:
    factor = scale.flat[0]
    for i in own_cells(gram.size):
        gram.flat[i] = gram.flat[i] * factor * factor


@portable_kernel
def polynomial(gram: ndarray, identity: ndarray, terms: tuple, scale: ndarray, squared: ndarray) -> None:
    """In place of G²."""
    (a, b, c), factor = terms, scale.flat[0]
    for i in own_cells(gram.size):
        squared.flat[i] = factor * (a * identity.flat[i] + b * gram.flat[i] + c * squared.flat[i])


@kernel
def descend(here: Here, table: ndarray, column: int, factor: float, direction: ndarray, weight: ndarray) -> None:
    """By the step's rate in that column of the table of settings, if the step applies."""
    if table[here.step, APPLY]:
        rate = factor * table[here.step, column]
        for i in range(weight.size):
            weight.flat[i] -= rate * direction.flat[i]
