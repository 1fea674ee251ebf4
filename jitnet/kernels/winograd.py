"""Winograd's F(2 × 2, 3 × 3): four outputs from 16 products instead of 36.

A 4 × 4 patch of the input and a 3 × 3 filter each become 16 *terms*. Terms are multiplied in pairs and summed over the
channels, which is 16 matrix products, and the 16 sums become a 2 × 2 patch of the output. All three changes are linear,
so the backward pass is made of their adjoints. Each is a rule for one line of a patch, used on rows and then columns.

A sample of terms has one row for each patch: 16 groups of channels, and perhaps some unused cells.
"""

from typing import Any

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.vector import lanes, load_first, splat, store_first, where_greater

Line = tuple[Any, ...]  # of vectors


@helper
def _load_line(array: ndarray, start: int, step: int, count: int) -> Line:
    return (
        load_first(array, start, count),
        load_first(array, start + step, count),
        load_first(array, start + 2 * step, count),
        load_first(array, start + 3 * step, count),
    )


@helper
def _store_line(array: ndarray, start: int, step: int, count: int, line: Line) -> None:
    for i in range(len(line)):
        store_first(array, start + i * step, line[i], count)


@helper
def _input_terms(a: Any, b: Any, c: Any, d: Any) -> Line:
    return a - c, b + c, c - b, d - b


@helper
def _input_terms_adjoint(a: Any, b: Any, c: Any, d: Any) -> Line:
    return a, b - c - d, b + c - a, d


@helper
def _outputs(a: Any, b: Any, c: Any, d: Any) -> Line:
    return a + b + c, b - c + d


@helper
def _outputs_adjoint(a: Any, b: Any) -> Line:
    return a, a + b, a - b, b


@helper
def _filter_terms(a: Any, b: Any, c: Any, half: Any) -> Line:
    return a, (a + c + b) * half, (a + c - b) * half, c


@helper
def _filter_terms_adjoint(a: Any, b: Any, c: Any, d: Any, half: Any) -> Line:
    return a + (b + c) * half, (b - c) * half, d + (b + c) * half


@kernel
def input_to_terms(x: ndarray, patches: ndarray, line: int, channels: int, terms: ndarray) -> None:
    """`patches` has each patch's offset in a sample, and `line` is the length of a row of the image."""
    row = terms.shape[1] // len(patches)
    for sample in range(len(x)):
        for patch in range(len(patches)):
            for c in range(0, channels, lanes(x)):
                at, count = sample * x.shape[1] + patches[patch] + c, channels - c
                p = _input_terms(*_load_line(x, at, channels, count))
                q = _input_terms(*_load_line(x, at + line, channels, count))
                r = _input_terms(*_load_line(x, at + 2 * line, channels, count))
                s = _input_terms(*_load_line(x, at + 3 * line, channels, count))
                to = sample * terms.shape[1] + patch * row + c
                for j in range(4):
                    _store_line(terms, to + j * channels, 4 * channels, count, _input_terms(p[j], q[j], r[j], s[j]))


@kernel
def add_terms_to_input(terms: ndarray, patches: ndarray, line: int, channels: int, x: ndarray) -> None:
    """The adjoint of `input_to_terms`. Patches overlap, so it adds."""
    row = terms.shape[1] // len(patches)
    for sample in range(len(x)):
        for patch in range(len(patches)):
            for c in range(0, channels, lanes(x)):
                at, count = sample * terms.shape[1] + patch * row + c, channels - c
                p = _input_terms_adjoint(*_load_line(terms, at, channels, count))
                q = _input_terms_adjoint(*_load_line(terms, at + 4 * channels, channels, count))
                r = _input_terms_adjoint(*_load_line(terms, at + 8 * channels, channels, count))
                s = _input_terms_adjoint(*_load_line(terms, at + 12 * channels, channels, count))
                for j in range(4):
                    to = sample * x.shape[1] + patches[patch] + j * channels + c
                    old, new = _load_line(x, to, line, count), _input_terms_adjoint(p[j], q[j], r[j], s[j])
                    _store_line(
                        x, to, line, count, (old[0] + new[0], old[1] + new[1], old[2] + new[2], old[3] + new[3])
                    )


@kernel
def terms_to_output(
    terms: ndarray, patches: ndarray, line: int, filters: int, bias: ndarray, floor: float, y: ndarray
) -> None:
    """`bias` may be empty."""
    row, lowest = terms.shape[1] // len(patches), splat(y, floor)
    for sample in range(len(y)):
        for patch in range(len(patches)):
            for f in range(0, filters, lanes(y)):
                at, count = sample * terms.shape[1] + patch * row + f, filters - f
                p = _outputs(*_load_line(terms, at, filters, count))
                q = _outputs(*_load_line(terms, at + 4 * filters, filters, count))
                r = _outputs(*_load_line(terms, at + 8 * filters, filters, count))
                s = _outputs(*_load_line(terms, at + 12 * filters, filters, count))
                to, offset = sample * y.shape[1] + patches[patch] + f, load_first(bias, f, len(bias) - f)
                for j in range(2):
                    column = _outputs(p[j], q[j], r[j], s[j])
                    for i in range(2):
                        value = column[i] + offset
                        store_first(y, to + i * line + j * filters, where_greater(value, lowest, value, lowest), count)


@kernel
def output_to_terms(y: ndarray, patches: ndarray, line: int, filters: int, terms: ndarray) -> None:
    """The adjoint of `terms_to_output`."""
    row = terms.shape[1] // len(patches)
    for sample in range(len(y)):
        for patch in range(len(patches)):
            for f in range(0, filters, lanes(y)):
                at, count = sample * y.shape[1] + patches[patch] + f, filters - f
                p = _outputs_adjoint(load_first(y, at, count), load_first(y, at + filters, count))
                q = _outputs_adjoint(load_first(y, at + line, count), load_first(y, at + line + filters, count))
                to = sample * terms.shape[1] + patch * row + f
                for j in range(4):
                    _store_line(terms, to + j * filters, 4 * filters, count, _outputs_adjoint(p[j], q[j]))


@helper
def _filter_row(weight: ndarray, at: int, step: int, count: int) -> Line:
    cells = (
        load_first(weight, at, count),
        load_first(weight, at + step, count),
        load_first(weight, at + 2 * step, count),
    )
    return _filter_terms(cells[0], cells[1], cells[2], splat(weight, 0.5))


@kernel
def filter_to_terms(here: Here, weight: ndarray, terms: ndarray) -> None:
    """Channels `start` to `stop` of terms (channels, 16 × filters), from weight (3, 3, channels, filters)."""
    filters, tap, half = weight.shape[3], weight.size // 9, splat(weight, 0.5)
    for c in range(here.start, here.stop):
        for f in range(0, filters, lanes(weight)):
            at, count = c * filters + f, filters - f
            p, q = _filter_row(weight, at, tap, count), _filter_row(weight, at + 3 * tap, tap, count)
            r = _filter_row(weight, at + 6 * tap, tap, count)
            for j in range(4):
                _store_line(
                    terms, (16 * c + j) * filters + f, 4 * filters, count, _filter_terms(p[j], q[j], r[j], half)
                )


@helper
def _terms_row(terms: ndarray, at: int, step: int, count: int) -> Line:
    a, b, c, d = _load_line(terms, at, step, count)
    return _filter_terms_adjoint(a, b, c, d, splat(terms, 0.5))


@kernel
def terms_to_filter(here: Here, terms: ndarray, weight: ndarray) -> None:
    """The adjoint of `filter_to_terms`."""
    filters, tap, half = weight.shape[3], weight.size // 9, splat(weight, 0.5)
    for c in range(here.start, here.stop):
        for f in range(0, filters, lanes(weight)):
            at, count = 16 * c * filters + f, filters - f
            p, q = _terms_row(terms, at, filters, count), _terms_row(terms, at + 4 * filters, filters, count)
            r = _terms_row(terms, at + 8 * filters, filters, count)
            s = _terms_row(terms, at + 12 * filters, filters, count)
            for j in range(3):
                column = _filter_terms_adjoint(p[j], q[j], r[j], s[j], half)
                _store_line(weight, j * tap + c * filters + f, 3 * tap, count, column)
