"""Sums and maxima along one axis."""

from numpy import ndarray

from jitnet.cuda.losses import PARTIAL_SUMS
from jitnet.cuda.rows import leads, own_cells, places, team_for, team_maximum, team_sum
from jitnet.cuda.runtime import STEP, add_at, all_threads, first_item, helper, twin_of
from jitnet.kernels import reductions as cpu


@twin_of(cpu.add_column_sums)
def add_column_sums(x: ndarray, sums: ndarray) -> None:
    for first in range(first_item(), min(x.size, PARTIAL_SUMS * len(sums)), all_threads()):
        total = x.dtype.type(0)
        for i in range(first, x.size, PARTIAL_SUMS * len(sums)):
            total += x.flat[i]
        add_at(sums, first % len(sums), total)


@helper
def _reduce(x: ndarray, count: int, inner: int, y: ndarray, takes_largest: bool) -> None:
    team = team_for(count if inner == 1 else count // 32)  # so that neighbouring threads read neighbouring cells
    for place in range(first_item(), places(y.size, team), all_threads()):
        line, start, stop = own_cells(place, y.size, count, team)
        first = line // inner * count * inner + line % inner
        result = x.flat[first] if takes_largest else x.dtype.type(0)
        for i in range(start, stop, team):
            value = x.flat[first + (i - line * count) * inner]
            result = (value if value > result or value != value else result) if takes_largest else result + value
        result = team_maximum(result, x, team) if takes_largest else team_sum(result, x, team)
        if leads(place, y.size, team):
            y.flat[line] = result


@twin_of(cpu.sums)
def sums(x: ndarray, count: int, inner: int, y: ndarray) -> None:
    _reduce(x, count, inner, y, False)


@twin_of(cpu.maxima)
def maxima(x: ndarray, count: int, inner: int, y: ndarray) -> None:
    _reduce(x, count, inner, y, True)


@twin_of(cpu.keep_classes)
def keep_classes(here: ndarray, scores: ndarray, kept: ndarray) -> None:
    rows, classes = len(scores) * kept.shape[1], scores.shape[1] // kept.shape[1]
    for row in range(first_item(), rows, all_threads()):
        start, first = row * classes, 0
        for c in range(1, classes):
            score, best = scores.flat[start + c], scores.flat[start + first]
            first = c if best == best and not score <= best else first
        kept.flat[here[STEP] * rows + row] = first
