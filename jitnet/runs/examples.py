"""Raw data as a trained model's inputs, in parts of bounded size."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, MissingFileError
from jitnet.data import arrays, images, sources
from jitnet.data.tables import cells, reading, series
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.files import TableFile
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.table import Table
from jitnet.runs.array_problem import is_one_hot
from jitnet.runs.recipe import ArrayInputs, Target

_VALUES = 1 << 22  # in one part


@dataclass(frozen=True)
class Examples:
    """Of `len(is_used)` rows, those that can be used are in x, and in y if targets were asked for."""

    x: np.ndarray
    y: Any
    is_used: np.ndarray
    files: list[str] = field(default_factory=list)
    skipped: Mapping[str, int] = field(default_factory=dict)  # lines of a table that are not rows of data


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

    def __init__(self, inputs: TableInputs, lag: int, dtype: np.dtype) -> None:
        assert inputs.window
        self._inputs, self._window, self._lag = inputs, inputs.window, lag
        self._rows = np.zeros((0, inputs.width), dtype)
        self._groups = np.zeros(0, np.int64)
        self._numbers: dict[str, int] = {}

    def of(self, table: Table, rows: np.ndarray, style: TextStyle) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A view of windows, the index in it for each row, and whether that window is complete."""
        groups = np.zeros(len(table), np.int64)
        needed = self._window + self._lag - 1
        if self._inputs.group:
            codes, names = table[self._inputs.group].categories(())
            groups = np.array(
                [self._numbers.setdefault(cells.category_key(name), len(self._numbers)) for name in (*names, "")]
            )[codes]
        self._inputs.require_time_order(table, style, groups)
        groups = np.r_[self._groups, groups]
        order = np.argsort(groups, kind="stable")
        rows = np.concatenate([self._rows, rows])[order]
        groups = groups[order]
        index = np.argsort(order)[len(self._rows) :]
        before, after = series.positions_in_groups(groups)
        self._rows, self._groups = rows[after < needed], groups[after < needed]
        return series.windows_of(rows, self._window, self._lag), index, before[index] >= needed


def table_examples(
    data: Any, inputs: TableInputs, target: Target, style: TextStyle, dtype: np.dtype, with_targets: bool, y: Any
) -> Iterator[Examples]:
    """With targets, a time series' window is the one that the row's target is to be forecast from."""
    tables: Iterable[Table]
    if is_path(data) or _are_paths(data):
        known = inputs.columns if inputs.has_header else ()
        files = (
            TableFile(path, style, [inputs.group] if inputs.group else [], known, inputs.decimal)
            for path in ([data] if is_path(data) else data)
        )
        tables = (piece for file in files for piece in file.pieces())
    else:
        tables = [from_python(data)]
    windows = inputs.window and _Windows(inputs, inputs.horizon * with_targets, dtype)
    done = 0
    labels = None if y is None else from_python({target.name: np.ravel(y)})
    for piece in filter(len, tables):
        table = inputs.matched(piece, target.name)
        x = inputs.matrix(table, style, dtype)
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
            skipped = {} if part.start else table.skipped
            yield Examples(x[index[part][is_used[part]]], values[part][is_used[part]], is_used[part], skipped=skipped)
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


def array_examples(
    data: Any, shape: Shape, inputs: ArrayInputs, target: Target, with_targets: bool, y: Any
) -> Iterator[Examples]:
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
    if with_targets:
        if y is None:
            raise DataError(
                "The data has no targets to compare with. Name their file with --target, or put images in a folder for "
                "each class."
            )
        y = _array_targets(y, target)
        arrays.require_same_length([("x", x), ("y", y)])
    for part in parts_of(len(x if files else arrays.as_batch("x", x, shape)), shape):
        own = images.load_images(x[part], shape) if files else x[part]
        names = [os.fspath(each) for each in x[part] if is_path(each)] if files else []
        yield Examples(own, y[part] if with_targets else None, np.ones(len(own), bool), names)
