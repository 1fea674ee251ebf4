"""Raw data as a trained model's inputs, in parts of bounded size."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, MissingFileError
from jitnet.data import arrays, images, sources
from jitnet.data.tables import cells, clock, reading, series
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.table import Table
from jitnet.runs.images.problem import is_one_hot
from jitnet.runs.recipe import ArrayInputs, Target
from jitnet.runs.tables.text import TextScores

_VALUES = 1 << 22  # in one part


@dataclass(frozen=True)
class Examples:
    """Of `len(is_used)` rows, those that can be used are in x, and in y if targets were asked for."""

    x: np.ndarray
    y: Any
    is_used: np.ndarray
    files: list[str] = field(default_factory=list)
    skipped: Mapping[str, int] = field(default_factory=dict)  # lines of a table that are not rows of data
    odd: Mapping[tuple[str, str], int] = field(default_factory=dict)  # unusual cells, by their kind and their column


def parts_of(count: int, shape: Shape) -> Iterator[slice]:
    rows = max(1, _VALUES // int(np.prod(shape)))
    return (slice(start, start + rows) for start in range(0, count, rows))


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _are_paths(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and all(map(is_path, given))


def _targets(table: Table, name: str | int, target: Target, missing: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The targets, and which rows have one."""
    column = table[name]
    if not target.classifies:
        values = reading.as_numbers(column, table.decimal, missing).required(table, column, "numbers")
        return values[:, None], ~np.isnan(values)
    indices, is_unknown = reading.as_indices(column, target.classes, missing)
    if is_unknown.any():
        raise DataError(
            f"In {table.source}, {table.name_cells(column, is_unknown)}, but the model knows only the classes "
            f"{target.classes[:20]}."
        )
    return indices, indices >= 0


class _Windows:
    """Keeps the last rows of each series from one piece for the next."""

    def __init__(self, inputs: TableInputs, target: Target, lag: int, dtype: np.dtype) -> None:
        assert inputs.window
        self._inputs, self._window, self._lag, self._last = inputs, inputs.window, lag, target.last
        self._rows, self._groups, self._steps = np.zeros((0, inputs.width), dtype), np.zeros(0, np.int64), np.zeros(0)
        self._numbers: dict[tuple[str, ...], int] = {}

    def of(self, table: Table, rows: np.ndarray, style: TextStyle) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A view of windows, the index in it for each row, and whether that window is complete."""
        inputs, groups, steps = self._inputs, np.zeros(len(table), np.int64), np.zeros(len(table))
        needed = self._window + self._lag - 1
        if inputs.groups:
            codes, keys = table.groups(inputs.groups)
            spelled = (tuple(map(cells.group_key, key)) for key in (*keys, [""] * len(inputs.groups)))
            groups = np.array([self._numbers.setdefault(key, len(self._numbers)) for key in spelled])[codes]
        if inputs.clock:
            clock.require_order(table, inputs.clock.column, times := inputs.times(table, style), groups)
            steps = inputs.clock.in_steps(times)
        elif dated := [name for name in inputs.date_orders if (inputs.dates(table, name, style) // 1).any()]:
            clock.require_order(table, dated[0], inputs.dates(table, dated[0], style), groups)
        order = np.argsort(groups := np.r_[self._groups, groups], kind="stable")
        rows, groups, steps = np.r_[self._rows, rows][order], groups[order], np.r_[self._steps, steps][order]
        index = np.argsort(order)[len(self._rows) :]
        before, is_early = rows_before(inputs, rows, groups, steps, self._last)
        is_kept = (series.positions_in_groups(groups)[1] < max(needed, 1)) & ~is_early
        self._rows, self._groups, self._steps = rows[is_kept], groups[is_kept], steps[is_kept]
        return series.windows_of(rows, self._window, self._lag), index, before[index] >= needed


def rows_before(
    inputs: TableInputs, rows: np.ndarray, groups: np.ndarray, steps: np.ndarray, last: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Fills the rows, which are sorted by series. For each, gives the number before it since a gap or the beginning.

    A series begins with the first value in column `last`. The second result marks the rows before that, which get −1.
    """
    is_early = series.fill_rows(rows, groups, last)
    follows_a_break = np.r_[False, is_early[:-1]]
    if inputs.clock and inputs.fills:
        follows_a_break |= clock.differences(steps, groups) > inputs.clock.longest
    return np.where(is_early, -1, series.positions_in_groups(series.stretches(groups, follows_a_break))[0]), is_early


def tables_of(data: Any, inputs: TableInputs, target: Target, style: TextStyle) -> Iterable[Table]:
    """Pieces of files, or what Python gave."""
    if not (is_path(data) or _are_paths(data)):
        return [replace(from_python(data), decimal=style.decimal or ".")]
    files = (inputs.file(path, style, target.name, target.classes) for path in ([data] if is_path(data) else data))
    return (piece for file in files for piece in file.pieces())


def table_examples(
    data: Any, inputs: TableInputs, target: Target, style: TextStyle, dtype: np.dtype, with_targets: bool, y: Any,
    text_scores: TextScores | None,
) -> Iterator[Examples]:  # fmt: skip
    """With targets, a time series' window is the one that the row's target is to be forecast from."""
    windows = inputs.window and _Windows(inputs, target, inputs.horizon * with_targets, dtype)
    done, date_orders = 0, dict[tuple[str, str], str]()
    labels = None if y is None else inputs.conformed(from_python({target.name: np.ravel(y)}), target.name)
    for piece in filter(len, tables_of(data, inputs, target, style)):
        table = inputs.matched(piece, target.name)
        if not style.date_order:
            inputs.require_one_date_order(table, date_orders)
        x = inputs.matrix(table, style, dtype, odd := Counter[tuple[str, str]]())
        if text_scores:
            text_scores.fill(x, table, style.missing)
        index = np.arange(len(table))
        is_used = np.ones(len(table), bool)
        if windows:
            x, index, is_used = windows.of(table, x, style)
        values = index
        if with_targets:
            own = labels.take(slice(done, done + len(table))) if labels else table
            arrays.require_same_length([("the data", index), ("y", own.records)])
            values, has_target = _targets(own, target.name, target, inputs.missing + style.missing)
            is_used, done = is_used & has_target, done + len(table)
        for part in parts_of(len(table), x.shape[1:]):
            counts = ({}, {}) if part.start else (table.skipped, +odd)
            yield Examples(x[index[part][is_used[part]]], values[part][is_used[part]], is_used[part], [], *counts)
    if labels and len(labels) != done:
        raise DataError(f"y must have {done} values, one for each row, got {len(labels)}.")


def _array_targets(y: Any, target: Target) -> np.ndarray:
    y = np.asarray(y).reshape(len(y), -1)
    if not target.classifies:
        return arrays.as_batch("y", y, (len(target.center),)).astype(np.float64)
    if y.shape[1] == len(target.classes) and is_one_hot(y):
        return y.argmax(1)
    return _targets(from_python({"label": y[:, 0].astype(str) if y.dtype.kind == "S" else y[:, 0]}), 0, target, ())[0]


def _image_sources(data: Any, with_labels: bool) -> tuple[Sequence[Any], Any] | None:
    """Image files or Pillow images, and the labels that their folders give; or None if the data is arrays."""
    if is_path(data) and sources.kind_of(os.fspath(data)) == "images":
        if not Path(data).is_dir():
            return [data], None
        if with_labels:
            training, test = sources.image_parts(Path(data))
            return images.labelled_files(test or training)[:2]
        if files := list(filter(images.is_image, images.files_in(Path(data)))):
            return files, None
        raise MissingFileError(f"{data} holds no images.")
    members = data if isinstance(data, list | tuple) else [] if is_path(data) else [data]
    return (members, None) if members and all(is_path(each) or hasattr(each, "getbands") for each in members) else None


def _require_unscaled(pixels: np.ndarray, white: float) -> None:
    """Refuse pixels that were divided by `white` or standardised already, since the model would see them as black."""
    if pixels.dtype.kind != "f" or not pixels.size or white <= 10:
        return
    low, high = arrays.value_range(pixels)
    # Resizing overshoots 1 a little, and standardised pixels reach a few standard deviations.
    if 0 < max(-low, high) <= 1.5 or (low < 0 and max(-low, high) < white / 16):
        raise DataError(
            f"These pixels lie between {low:.3g} and {high:.3g}, so they seem to be scaled already. The model scales "
            f"them itself, and takes 0 to {white:g}. Give them in that range, or as integers if they are that dark."
        )


def array_examples(
    data: Any, shape: Shape, inputs: ArrayInputs, target: Target, with_targets: bool, y: Any, white: float
) -> Iterator[Examples]:
    """`white` is the value that the network divides its inputs by."""
    files = _image_sources(data, with_targets and y is None)
    x: Any
    if files and inputs.kind != "images":
        raise DataError(f"The model takes arrays of shape {arrays.describe_batch(shape)}, not image files.")
    if files:
        x, y = files[0], files[1] if y is None else y
    elif is_path(data):
        read = sources.read_dataset(os.fspath(data), y if is_path(y) or isinstance(y, int) else None)
        if inputs.target_column is not None and read.x.shape[1:] == (shape[0] + 1,):
            read = sources.read_dataset(os.fspath(data), inputs.target_column)
        x, own = read.test or (read.x, read.y)
        if y is None or is_path(y) or isinstance(y, int):
            y = (np.array(read.classes)[own] if read.classes else own) if len(own) else None
    else:
        x = arrays.as_numbers("x", data)
        x = x[..., None] if (*x.shape[1:], 1) == shape else x
    if not files:
        _require_unscaled(x, white)
    if with_targets:
        if y is None:
            raise DataError(
                "The data has no targets to compare with. Name their file with --target, or put images in a folder for "
                "each class."
            )
        y = _array_targets(y, target)
        arrays.require_same_length([("x", x), ("y", y)])
    for part in parts_of(len(x if files else arrays.as_batch("x", x, shape)), shape):
        own = images.load_images(x[part], shape, inputs.levels) if files else x[part]
        names = [os.fspath(each) for each in x[part] if is_path(each)] if files else []
        yield Examples(own, y[part] if with_targets else None, np.ones(len(own), bool), names)
