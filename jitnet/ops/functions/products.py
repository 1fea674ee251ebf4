"""Matrix products."""

import math
import string
from collections import Counter

from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.ir.nodes import DType, Node
from jitnet.ir.sizes import BATCH, is_known
from jitnet.ops.calls import Operand, operation
from jitnet.ops.functions.arrangement import transpose
from jitnet.ops.functions.indexing import along_diagonal
from jitnet.primitives.arrangement import reshaped, with_ones, without
from jitnet.primitives.products import MatMul

Term = tuple[Node, str]  # with a letter for each axis


def _product(a: Node, b: Node, op: MatMul) -> Node:
    """The kernels of products work in floats, so integers are multiplied and added up one by one."""
    in_floats = op(a, b)  # which checks the shapes
    if max(a.dtype, b.dtype) is not DType.INT64:
        return in_floats
    columns = with_ones(b, len(b.dims) - 2)
    return (a[..., None, :] * columns).sum(-1) if op.swaps_right else (a[..., None] * columns).sum(-2)


@operation()
def matmul(a: Operand, b: Operand) -> Node:
    if not (a.dims and b.dims):
        raise ShapeError("each needs at least one axis. For a number, use *.")
    y = _product(a if len(a.dims) > 1 else with_ones(a, 0), b if len(b.dims) > 1 else with_ones(b, 1), MatMul())
    return without(y, *(len(y.dims) - back for back, x in ((2, a), (1, b)) if len(x.dims) == 1))


@operation()
def einsum(subscripts: str, *operands: Operand) -> Node:
    """As NumPy's. Operands are multiplied in pairs, from left to right."""
    letters, wanted = parsed(str(subscripts), [len(x.dims) for x in operands])
    first, *others = map(_without_repeats, zip(operands, letters, strict=True))
    for position, other in enumerate(others):
        first = _contracted(first, other, wanted + "".join(own for _, own in others[position + 1 :]))
    return _arranged(_summed(first, wanted), wanted)


def parsed(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms = given.split(",")
    hidden = [max(0, rank - len(term) + 3) * ("..." in term) for term, rank in zip(terms, ranks, strict=False)]
    dots = spare[: max(hidden)]
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=False)]
    counts = Counter("".join(terms))
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in counts if counts[each] == 1 and each not in dots))
    wanted = wanted.replace("...", dots)
    if list(map(len, terms)) != ranks or given.count(",") >= len(ranks) or not all(map(str.isalpha, counts)):
        raise ShapeError(f"{subscripts!r} must have a letter for each axis of each operand, the batch too.")
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise ArgumentError(f"the result of {subscripts!r} must have distinct letters of the operands.")
    return terms, wanted


def _without_repeats(term: Term) -> Term:
    x, own = term
    for second in reversed(range(len(own))):
        if (first := own.index(own[second])) < second:
            x, own = along_diagonal(x, first, second), own[:second] + own[second + 1 :]
    return x, own


def _summed(term: Term, needed: str) -> Term:
    x, own = term
    axes = [axis for axis, letter in enumerate(own) if letter not in needed]
    return x.sum(axes), "".join(letter for letter in own if letter in needed)


def _arranged(term: Term, order: str) -> Node:
    """With axes of one for the letters that it lacks."""
    x, own = term
    x = transpose(x, [own.index(letter) for letter in order if letter in own])
    return with_ones(x, *(axis for axis, letter in enumerate(order) if letter not in own))


def _contracted(left: Term, right: Term, needed: str) -> Term:
    left, right = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    sizes = [dict(zip(own, x.dims, strict=True)) for x, own in (left, right)]
    every = sizes[0] | sizes[1]
    inner = [each for each in left[1] if each not in needed and sizes[0][each] == sizes[1][each]]
    inner = inner if all(is_known(every[each]) for each in inner) else inner[-1:]  # which can be merged into one
    outer = sorted((each for each in every if each not in inner), key=lambda each: every[each] != BATCH)
    if not inner:
        order = "".join(outer)
        return _summed((_arranged(left, order) * _arranged(right, order), order), needed)
    # A letter of each alone makes its rows or columns. The batch stays in front, so that samples stay apart.
    free = [[each for each in outer if each in own and each not in other] for own, other in (sizes, sizes[::-1])]
    columns = "".join(each for each in free[1] if every[each] != BATCH or len(outer) <= 2)[-1:]
    rows = "".join(each for each in free[0] if every[each] != BATCH or len(outer) <= 1 + len(columns))[-1:]
    stack = "".join(each for each in outer if each not in (rows, columns))
    a, b = (_arranged(term, stack + (own or "?") + "".join(inner)) for term, own in ((left, rows), (right, columns)))
    if len(inner) > 1:
        a, b = (reshaped(x, (*x.dims[: -len(inner)], math.prod(x.dims[-len(inner) :]))) for x in (a, b))
    y = _product(a, b, MatMul(swaps_right=True))
    y = without(y, *(len(stack) + place for place, own in enumerate((rows, columns)) if not own))
    return _summed((y, stack + rows + columns), needed)
