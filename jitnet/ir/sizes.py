"""The sizes of all of a value's axes, including the batch.

Two sizes are unknown while a graph is built: the batch, and the length of a sequence of any length. They are symbols,
which support the same arithmetic as whole numbers, so one shape rule serves both building and lowering.
"""

import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from jitnet.core.errors import ArgumentTypeError, ShapeError

Size = Any  # a whole number or a `Symbol`
Dims = tuple[Size, ...]
_Term = tuple[tuple[int, int], Fraction]  # the powers of the batch and of the length, and the coefficient
_CONSTANT = (0, 0)


def _terms_of(size: Size) -> Sequence[_Term]:
    return size.terms if isinstance(size, Symbol) else [(_CONSTANT, Fraction(int(size)))]


def _polynomial(terms: Iterable[_Term]) -> Size:
    sums: dict[tuple[int, int], Fraction] = defaultdict(Fraction)
    for powers, coefficient in terms:
        sums[powers] += coefficient
    constant = math.floor(sums.pop(_CONSTANT, 0))
    unknown = sorted((term for term in sums.items() if term[1]), reverse=True)
    return Symbol((*unknown, (_CONSTANT, Fraction(constant)))) if unknown else constant


@functools.total_ordering
class Symbol:
    """A polynomial in the batch size and the sequence length.

    It compares as if both were very large, and divides as if they were multiples of any number.
    """

    def __init__(self, terms: tuple[_Term, ...]) -> None:
        self.terms = terms  # from the highest power down to the constant

    def __add__(self, other: Size) -> Size:
        return _polynomial((*self.terms, *_terms_of(other)))

    def __mul__(self, other: Size) -> Size:
        return _polynomial(((a + c, b + d), x * y) for (a, b), x in self.terms for (c, d), y in _terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        (c, d), y = _terms_of(other)[0]
        return _polynomial(((a - c, b - d), x / y) for (a, b), x in self.terms if a >= c and b >= d)

    def __rfloordiv__(self, other: int) -> int:
        return 0

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Symbol) and self.terms == other.terms)

    def __gt__(self, other: Size) -> bool:
        return self - other > 0 if isinstance(other, Symbol) else self.terms[0][1] > 0

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return "batch" if follows_batch(self) else "length"


BATCH: Size = _polynomial([((1, 0), Fraction(1))])
OPEN: Size = _polynomial([((0, 1), Fraction(1))])  # the length of a sequence of any length


def is_known(size: Size) -> bool:
    return not isinstance(size, Symbol)


def follows_batch(size: Size) -> bool:
    """Whether it depends on the batch size, as the batch less one and twice the batch do."""
    return isinstance(size, Symbol) and size.terms[0][0][0] > 0


def is_per_sample(dims: Dims) -> bool:
    return dims[:1] == (BATCH,) and not any(map(follows_batch, dims[1:]))


def known_size(dims: Dims) -> int:
    return math.prod(filter(is_known, dims))


def shown(size: Size) -> Any:
    return size if is_known(size) else "batch" if follows_batch(size) else None


def describe(dims: Dims) -> str:
    return str(tuple(map(shown, dims))).replace("'", "")


def axis_of(axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ArgumentTypeError(f"an axis must be a whole number, got {axis!r}.")
    if not -rank <= int(axis) < rank:
        raise ShapeError(f"there is no axis {axis}.")
    return int(axis) % rank


def axes_of(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """The axes as non-negative numbers, in the order given. None means all axes."""
    given = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    axes = [axis_of(each, rank) for each in given]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"an axis comes twice in {axis}.")
    return axes


def strides_of(dims: Dims) -> list[int]:
    """The strides of a contiguous array, in elements. An axis of size one has stride zero, so that it broadcasts."""
    return [math.prod(dims[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(dims)]
