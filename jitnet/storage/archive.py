"""Arrays plus JSON in one safetensors file. Reading one never runs code."""

import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jitnet.core.errors import FileFormatError
from jitnet.storage.files import PathLike, explained, write_atomically

FORMAT_VERSION = 1


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    return functools.reduce(lambda so_far, key: zlib.crc32(arrays[key].data, so_far), sorted(arrays), 0)


def write_archive(path: PathLike, arrays: Mapping[str, np.ndarray], contents: Mapping[str, Any]) -> None:
    """Each entry of `contents` becomes one key of the metadata, as JSON."""
    metadata = {key: json.dumps(value) for key, value in contents.items()}
    metadata |= {"format": "jitnet", "format_version": str(FORMAT_VERSION)}
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    metadata["checksum"] = str(_checksum(contiguous))
    write_atomically(path, safetensors.numpy.save(contiguous, metadata))


def read_tensors(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of any safetensors file."""
    with explained("read", path):
        open(path, "rb").close()  # for the system's own reason, which safetensors does not pass on
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118 (not a mapping)
    except (safetensors.SafetensorError, TypeError) as error:
        raise FileFormatError(f"{path} is damaged or is not a safetensors file: {error}") from error


def read_archive(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays, metadata = read_tensors(path)
    _check_format(path, metadata.pop("format", None), metadata.pop("format_version", ""))
    if (checksum := metadata.pop("checksum", None)) and checksum != str(_checksum(arrays)):
        raise FileFormatError(
            f"{path} is damaged: its tensors are not those that were saved. If you changed them yourself, remove "
            "`checksum` from its metadata."
        )
    try:
        return arrays, {key: json.loads(value) for key, value in metadata.items()}
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from error


def _check_format(path: PathLike, name: str | None, version: str) -> None:
    if name != "jitnet":
        raise FileFormatError(
            f"{path} holds tensors but was not written by jitnet. Build the network and give it the tensors with "
            "net.load_state_dict(safetensors.numpy.load_file(path))."
        )
    if version != str(FORMAT_VERSION):
        raise FileFormatError(
            f"{path} has format version {version}, and this jitnet reads version {FORMAT_VERSION}. Upgrade jitnet."
        )
