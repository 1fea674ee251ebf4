"""Image files, and folders with one folder for each class."""

import math
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, FileFormatError, MissingFileError
from jitnet.core.memory_limit import require_memory
from jitnet.core.threads import get_threads
from jitnet.data.dataset import Dataset
from jitnet.storage.files import PathLike, explained

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # none of which starts another program
_LARGEST_DEFAULT = 64
_SMALLEST_DEFAULT = 8
_SIZES_TRIED = 100
_SIXTEEN_BITS = (0.0, 65535.0)
_TURNS = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)

Levels = tuple[float, float]  # black and white, in images of more than 8 bits


def visible(folder: Path) -> list[Path]:
    with explained("read the folder", folder):
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "@eaDir")))


def files_in(folder: Path) -> list[Path]:
    """At any depth."""
    return [file for entry in visible(folder) for file in (files_in(entry) if entry.is_dir() else [entry])]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _with_image(path: PathLike, use: Any) -> Any:
    from PIL import Image

    with explained("read", path):
        file = open(path, "rb")  # noqa: SIM115 (closed below)
    try:
        with file, Image.open(file, formats=_FORMATS) as image:
            return use(image)
    except Exception as error:  # Pillow's decoders raise all kinds
        reason = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FileFormatError(f"{path} cannot be read as an image: {reason}. Replace it or remove it.") from None


def _upright(image: Any) -> Any:
    """Pillow's `exif_transpose` also writes the other tags again, and fails on any that is mistyped."""
    from PIL import ExifTags, Image

    image.load()  # which turns a TIFF, and finds a PNG's tags
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    return image.transpose(Image.Transpose[turn]) if turn else image


def _is_deep(image: Any) -> bool:
    return image.mode[0] in "IF"


def fitted(image: Any, shape: Shape, levels: Levels | None = None) -> np.ndarray:
    """A Pillow image as uint8 of this shape: upright, on white, scaled to cover it, and cut evenly to it."""
    from PIL import Image, ImageOps

    height, width, channels = shape
    image = _upright(image)
    if _is_deep(image):
        values = np.asarray(image, np.float64)
        float_levels = (0, 255 if (values > 1.5).any() else 1)  # resizing overshoots 1 a little
        black, white = levels or (float_levels if image.mode == "F" else _SIXTEEN_BITS)
        shares = (np.nan_to_num(values, nan=black).clip(black, white) - black) / (white - black)
        image = Image.fromarray((255 * shares).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)).reshape(shape)


def load_images(sources: Sequence[Any], shape: Shape, levels: Levels | None = None) -> np.ndarray:
    """From paths or Pillow images."""
    if shape[2] not in (1, 3):
        raise DataError(f"Image files have 1 or 3 channels, but the model takes {shape[2]}.")
    require_memory(len(sources) * math.prod(shape), f"{len(sources):,} images of {shape}", "Use a smaller size.")
    images = np.empty((len(sources), *shape), np.uint8)

    def from_file(image: Any) -> np.ndarray:
        image.draft(None, (2 * max(shape[:2]),) * 2)  # a large JPEG is decoded at a fraction of its size
        return fitted(image, shape, levels)

    def load(index: int) -> None:
        source = sources[index]
        images[index] = (
            _with_image(source, from_file) if isinstance(source, str | os.PathLike) else fitted(source, shape, levels)
        )

    with ThreadPoolExecutor(get_threads()) as pool, warnings.catch_warnings(action="ignore"):
        list(pool.map(load, range(len(sources))))
    return images


def labelled_files(folder: Path) -> tuple[list[Path], list[str], int]:
    """The images in the class folders, their classes, and the number of other files."""
    entries = visible(folder)
    found = [(file, entry.name) for entry in entries if entry.is_dir() for file in files_in(entry)]
    images = [(file, unicodedata.normalize("NFC", name)) for file, name in found if is_image(file)]
    if not images:
        raise MissingFileError(f"{folder} has no folders of images. Put each class's images in a folder of its name.")
    others = len(found) - len(images) + sum(not entry.is_dir() for entry in entries)
    return [file for file, _ in images], [name for _, name in images], others


def _usual_size(files: list[Path]) -> list[int]:
    tried = np.random.default_rng(0).permutation(len(files))[:_SIZES_TRIED]
    sizes = [_with_image(files[index], lambda image: _upright(image).size[::-1]) for index in np.sort(tried)]
    usual, count = Counter(sizes).most_common(1)[0]
    middle = int(np.median(np.min(sizes, 1)))
    sides = np.array(usual if 2 * count > len(sizes) else (max(middle, _SMALLEST_DEFAULT),) * 2)
    return np.ceil(sides * min(1, _LARGEST_DEFAULT / sides.max())).astype(int).tolist()


def _survey(files: list[Path]) -> tuple[bool, Levels | None]:
    """Whether all are grey; and the levels that those of more than 8 bits use, which keep their relative brightness."""

    def describe(image: Any) -> tuple[bool, list[float]]:
        values = np.asarray(image) if _is_deep(image) else np.zeros(0)
        values = values[np.isfinite(values)]
        return _is_deep(image) or image.mode in ("1", "L", "LA"), [values.min(), values.max()] if len(values) else []

    is_grey, ranges = zip(*(_with_image(file, describe) for file in files), strict=True)
    if not (found := [float(value) for each in ranges for value in each]):
        return all(is_grey), None
    black, white = min(found), max(found)
    fills_sixteen_bits = 0 <= black < black + 2**15 <= white < 2**16
    return all(is_grey), _SIXTEEN_BITS if fills_sixteen_bits else (black, white if white > black else black + 1)


def read_image_folder(folder: Path, size: int | Sequence[int] | None, channels: int | None = None) -> Dataset:
    files, labels, others = labelled_files(folder)
    classes, y = np.unique(labels, return_inverse=True)
    with warnings.catch_warnings(action="ignore"):
        sides, (is_grey, levels) = _usual_size(files) if size is None else size, _survey(files)
    notes = [f"Skipped {others:,} file(s) that are not images in a class's folder"] if others else []
    if levels and levels != _SIXTEEN_BITS:
        notes.append("In images of more than 8 bits, {:g} is taken as black and {:g} as white".format(*levels))
    x = load_images(files, (*checks.per_axis("size", sides, 2), channels or (1 if is_grey else 3)), levels)
    names = [str(file.relative_to(folder)) for file in files]
    return Dataset(x, y, 255.0, None, classes.tolist(), names, notes, levels)


def read_images(
    folder: PathLike, size: int | Sequence[int] | None = None, *, channels: int | None = None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The uint8 images of a folder that has one folder for each class, their class indices, and the classes' names.

    `size` is a side or (height, width); by default the images' usual one, up to 64. There is one channel if all the
    images are grey, and otherwise three.
    """
    data = read_image_folder(Path(folder), size, channels and checks.integer("channels", channels))
    return data.x, data.y, data.classes
