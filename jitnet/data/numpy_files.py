"""`.npy` and `.npz` files. Arrays are mapped into memory wherever they are not compressed."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from jitnet.core.errors import FileFormatError
from jitnet.core.memory_limit import require_memory
from jitnet.storage.files import explained

_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    OverflowError,
    TypeError,
    RuntimeError,  # an encrypted file, or an unknown compression
    tokenize.TokenError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_NAMES = {
    "x": ("x", "images", "data", "features", "inputs", "arr_0"),
    "y": ("y", "labels", "target", "targets", "arr_1"),
}


def _header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are not read because that could run code")
    if not 0 < math.prod(shape) * dtype.itemsize <= size - file.tell():
        raise ValueError(f"its {size:,} bytes do not hold an array of shape {shape}")
    return shape, is_fortran, dtype


def _mapped(path: Path, file: IO[bytes], start: int, size: int) -> np.ndarray:
    shape, is_fortran, dtype = _header(file, size)
    return np.memmap(path, dtype, "r", start + file.tell(), shape, "F" if is_fortran else "C")


def read_npy(path: Path) -> np.ndarray:
    try:
        with explained("read", path), path.open("rb") as file:
            return _mapped(path, file, 0, path.stat().st_size)
    except _DAMAGE as error:
        raise FileFormatError(f"{path} cannot be read as a NumPy array: {error}.") from None


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with explained("read", path), path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            return {member.filename[:-4]: _member(path, raw, archive, member) for member in members}
    except _DAMAGE as error:
        raise FileFormatError(f"{path} cannot be read as NumPy arrays: {error}.") from None


def _member(path: Path, raw: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if member.compress_type == zipfile.ZIP_STORED:
            raw.seek(member.header_offset + 26)  # to the lengths of the two fields that end the entry's header
            return _mapped(
                path, file, member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4))), member.file_size
            )
        if member.compress_type != zipfile.ZIP_DEFLATED:
            raise ValueError(f"{member.filename} is compressed in a way that NumPy does not write")
        require_memory(member.file_size, f"{member.filename} in {path}, unpacked,", "Save it without compression.")
        _header(file, member.file_size)
        file.seek(0)
        return npy.read_array(file)


def find_array(arrays: Mapping[str, np.ndarray], kind: str, part: str) -> np.ndarray | None:
    """The inputs ("x") or the targets ("y") of the "train" or the "test" part, under any of their usual names."""
    named = {name.lower(): array for name, array in arrays.items()}
    patterns = [f"{{}}_{part}", f"{part}_{{}}", *(["{}"] if part == "train" else [])]
    return next(
        (named[key] for pattern in patterns for name in _NAMES[kind] if (key := pattern.format(name)) in named), None
    )
