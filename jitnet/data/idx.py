"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import re
import zlib
from pathlib import Path

import numpy as np

from jitnet.core.errors import FileFormatError, MissingFileError
from jitnet.core.memory_limit import require_memory
from jitnet.data.arrays import require_finite, require_indices
from jitnet.data.dataset import Dataset
from jitnet.storage.files import PathLike, explained

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BLOCK = 1 << 24
_MOST_CLASSES = 100_000
# As in train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte or emnist-digits-test-images-idx3-ubyte
_FILE_NAME = re.compile(r"(?:[^.].*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_]\w+(?:\.gz)?", re.IGNORECASE)


def read_idx(path: PathLike) -> np.ndarray:
    """The array in an IDX file. Browsers often unpack a download and keep its name, so the name decides nothing."""
    with explained("read", path), open(path, "rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file, path)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FileFormatError(f"{path} is a damaged or incomplete gzip file ({error}). Get it again.") from None


def _parse(file: io.BufferedIOBase, path: PathLike) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 8:
        raise FileFormatError(f"{path} is not an IDX file: it starts with {magic!r}.")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise FileFormatError(f"{path} ends inside its header. Get it again.")
    dtype = np.dtype(_TYPES[magic[2]])
    shape = tuple(np.frombuffer(sizes, ">u4").tolist())
    expected = math.prod(shape) * dtype.itemsize
    if expected == 0:
        raise FileFormatError(f"{path} is empty: its header gives the shape {shape}.")
    if isinstance(file, gzip.GzipFile):  # a small one can unpack to anything
        require_memory(expected, f"{path}, with the shape {shape} in its header,", "Is it damaged?")
    body = bytearray()
    while len(body) <= expected and (block := file.read(_READ_BLOCK)):  # in blocks, since the header may lie
        body += block
    if len(body) != expected:
        held = f"only {len(body):,}" if len(body) < expected else "more"
        raise FileFormatError(f"{path} should hold {expected:,} bytes for its shape {shape}, but holds {held}.")
    return np.frombuffer(body, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def read_idx_folder(folder: PathLike) -> Dataset:
    """The training pair of an MNIST-style folder, and its t10k pair as the test set if that is there."""
    files = find_files(Path(folder))
    x, y = _read_pair(folder, files, "train")
    test = _read_pair(folder, files, "t10k") if any(part == "t10k" for part, _ in files) else None
    if test and test[0].shape[1:] != x.shape[1:]:
        raise FileFormatError(f"The test images in {folder} are {test[0].shape[1:]}, the training ones {x.shape[1:]}.")
    brightest = 255.0 if x.dtype == np.uint8 else max(abs(float(x.min())), abs(float(x.max()))) or 1.0
    return Dataset(x, y, brightest, test)


def find_files(folder: Path) -> dict[tuple[str, str], Path]:
    with explained("read the folder", folder):
        entries = sorted(folder.iterdir(), reverse=True)
    files: dict[tuple[str, str], Path] = {}
    for entry in entries:
        if (match := _FILE_NAME.fullmatch(entry.name)) and entry.is_file():
            key = (match[1].lower().replace("test", "t10k"), match[2].lower())
            if key in files and files[key].name[: match.start(1)] != entry.name[: match.start(1)]:
                raise FileFormatError(f"{folder} holds more than one data set: {files[key].name} and {entry.name}.")
            files[key] = entry  # of a packed and an unpacked copy, the unpacked one comes last
    return files


def _read_pair(folder: PathLike, files: dict[tuple[str, str], Path], part: str) -> tuple[np.ndarray, np.ndarray]:
    for kind, name in (("images", f"{part}-images-idx3-ubyte"), ("labels", f"{part}-labels-idx1-ubyte")):
        if (part, kind) not in files:
            raise MissingFileError(f"{folder} has no file {name} or {name}.gz.")
    image_file, label_file = files[part, "images"], files[part, "labels"]
    images, labels = read_idx(image_file), read_idx(label_file)
    if images.ndim not in (3, 4):
        raise FileFormatError(f"{image_file} should hold images (n, height, width), but its shape is {images.shape}.")
    if labels.shape != images.shape[:1]:
        raise FileFormatError(f"{label_file} should hold {len(images)} labels, but its shape is {labels.shape}.")
    require_finite(image_file.name, images, np.dtype(np.float32))
    require_indices(label_file.name, labels, _MOST_CLASSES, "class indices")
    return images.reshape(*images.shape[:3], -1), labels.astype(np.int64)
