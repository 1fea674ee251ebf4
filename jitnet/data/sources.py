"""Which reader a path calls for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jitnet.core.errors import ArgumentError, DataError, FileFormatError, MissingFileError
from jitnet.core.registry import suggest
from jitnet.data import cifar, idx, images, numpy_files
from jitnet.data.dataset import Dataset
from jitnet.data.digits import load_digits
from jitnet.storage.files import explained

BUILT_IN_DATA = "digits"
_NOTHING = np.zeros(0)


def kind_of(source: str) -> str:
    """One of "digits", "idx", "cifar", "numpy", "images" and "table"."""
    if source == BUILT_IN_DATA:
        return source
    path = Path(source)
    with explained("read", path):
        path.stat()
    if path.is_dir():
        if cifar.training_batches(path):
            return "cifar"
        if idx.find_files(path):
            return "idx"
        return "numpy" if any(path.glob("*.npy")) else "images"
    if "ubyte" in path.name or ".idx" in path.name:
        return "idx"
    if images.is_image(path):
        return "images"
    return {".npy": "numpy", ".npz": "numpy", ".bin": "cifar"}.get(path.suffix.lower(), "table")


def image_parts(folder: Path) -> tuple[Path, Path | None]:
    """The folders to train and to test on: those of class folders that are named so, or the given one and None."""
    nested = [
        entry for entry in images.visible(folder) if entry.is_dir() and any(map(Path.is_dir, images.visible(entry)))
    ]
    training, test, other = (
        [entry for entry in nested if re.search(rf"(^|[\W_]){word}($|[\W_]|set)", entry.name.lower())]
        for word in ("train(ing)?", "test(ing)?", "val(id|idation)?")
    )
    return (training[0], next(iter(test + other), None)) if training else (folder, None)


def read_dataset(
    source: str, target: str | int | None = None, image_size: int | Sequence[int] | None = None
) -> Dataset:
    """Any source but a table. Its y is empty if it has no targets."""
    kind, path = kind_of(source), Path(source)
    if kind == BUILT_IN_DATA:
        return Dataset(*load_digits(), brightest=16)
    if kind == "numpy":
        return _read_numpy(path, target)
    if kind == "cifar":
        return cifar.read_cifar_folder(path) if path.is_dir() else Dataset(*cifar.read_batches([path]), 255.0)
    if kind == "idx":
        return idx.read_idx_folder(path) if path.is_dir() else _shaped(Dataset(idx.read_idx(path), _NOTHING))
    if kind == "table":
        raise DataError(f"{source} is taken for a table, but the model takes images or arrays.")
    if not path.is_dir() or not any(map(images.is_image, images.files_in(path))):
        raise MissingFileError(
            f"{source} is not a data set. A folder must hold a folder of images for each class, "
            "train-images-idx3-ubyte and its labels, CIFAR's batches, or x.npy and y.npy."
        )
    return images.read_image_folder(image_parts(path)[0], image_size)


def _read_numpy(path: Path, target: str | int | None) -> Dataset:
    if path.is_dir():
        named = {file.stem: numpy_files.read_npy(file) for file in images.visible(path) if file.suffix == ".npy"}
    else:
        named = numpy_files.read_npz(path) if path.suffix.lower() == ".npz" else {"x": numpy_files.read_npy(path)}
    x, y, test_x, test_y = (numpy_files.find_array(named, kind, part) for part in ("train", "test") for kind in "xy")
    others = [array for name, array in named.items() if name != target]
    x = others[0] if x is None and len(others) == 1 else x
    if x is None:
        raise FileFormatError(
            f"{path} should hold arrays named x and y, or x_train and y_train, but has {list(named)}."
        )
    if str(target) in named:
        y = named[str(target)]
    elif str(target).lower().endswith(".npy"):
        y = numpy_files.read_npy(Path(str(target)))
    elif target is not None:
        if not (x.ndim == 2 and str(target).removeprefix("-").isdecimal() and -x.shape[1] <= int(target) < x.shape[1]):
            raise ArgumentError(
                f"For {path}, --target is an array's name, a .npy file or a column's position, got {target!r}. "
                f"{suggest(target, named)}"
            )
        column = int(target) % x.shape[1]
        y = x[:, column]
        x = _without_column(x, column)
    test = None if test_x is None or test_y is None else (test_x, test_y)
    for inputs, targets in filter(None, ((x, y), test)):
        if not inputs.ndim or (targets is not None and targets.shape[:1] != inputs.shape[:1]):
            raise DataError(
                f"In {path}, the inputs have shape {inputs.shape} and the targets "
                f"{getattr(targets, 'shape', 'are missing')}."
            )
    return _shaped(Dataset(x, _NOTHING if y is None else y, test=test))


def _without_column(x: np.ndarray, column: int) -> np.ndarray:
    """The first or the last can be left out without a copy."""
    if column == 0:
        return x[:, 1:]
    return x[:, :-1] if column == x.shape[1] - 1 else np.delete(x, column, 1)


def _shaped(data: Dataset) -> Dataset:
    """With a last axis for channels or features. Three axes are grey images if they are uint8, and else sequences."""

    def shaped(x: np.ndarray) -> np.ndarray:
        if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
            return np.moveaxis(x, 1, -1)
        return x[..., None] if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8) else x

    x = shaped(data.x)
    is_turned = data.x.ndim == 4 and x is not data.x
    notes = ["The images have their channels first, and were turned channels last"] if is_turned else []
    brightest = 255.0 if x.ndim == 4 and x.dtype == np.uint8 else None
    return replace(data, x=x, brightest=brightest, test=data.test and (shaped(data.test[0]), data.test[1]), notes=notes)
