"""Arrays plus JSON in one safetensors file. Reading one never runs code."""

import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jitnet.core.errors import FileFormatError
from jitnet.storage.files import PathLike, atomic_file, explained
from jitnet.storage.int8 import without_codes
from jitnet.storage.migration import migrate_archive

FORMAT_VERSION = 1
ATTACHED = "@attached/"  # before the keys of a network's attachments
_LENGTH_BYTES = 8  # of the number that a file starts with, which is its header's length
_KINDS = {"BOOL", "BF16", "F16", "F32", "F64", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))}


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    return functools.reduce(lambda so_far, key: zlib.crc32(arrays[key].data, so_far), sorted(arrays), 0)


def _header_checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> int:
    layouts = {key: [array.dtype.name, array.shape] for key, array in arrays.items()}
    return zlib.crc32(json.dumps([metadata, layouts], sort_keys=True).encode())


def write_archive(path: PathLike, arrays: Mapping[str, np.ndarray], contents: Mapping[str, Any]) -> None:
    """Each entry of `contents` becomes one key of the metadata, as JSON."""
    metadata = {key: json.dumps(value) for key, value in contents.items()}
    metadata |= {"format": "jitnet", "format_version": str(FORMAT_VERSION)}
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    metadata |= {"checksum": str(_checksum(contiguous)), "header_checksum": str(_header_checksum(contiguous, metadata))}
    # It also writes metadata in a random order, so that goes into the header here: equal models are equal files.
    stored = safetensors.numpy.save(contiguous)
    data_start = _LENGTH_BYTES + int.from_bytes(stored[:_LENGTH_BYTES], "little")
    entries = json.loads(stored[_LENGTH_BYTES:data_start]) | {"__metadata__": metadata}
    header = json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    with atomic_file(path) as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        file.write(memoryview(stored)[data_start:])


def read_tensors(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of any safetensors file. bfloat16, and jitnet's own int8, become floats."""
    arrays, metadata = _read_as_stored(path)
    return without_codes(arrays, path), metadata


def _read_as_stored(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    with explained("read", path):
        open(path, "rb").close()  # for the system's own reason, which safetensors does not pass on
    try:
        with safetensors.safe_open(path, "numpy") as file:
            kinds = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 (not a mapping)
            for key, kind in kinds.items():
                if kind not in _KINDS:
                    raise FileFormatError(
                        f"{path} holds {key!r} as {kind}, which jitnet cannot read. Convert it to float32, float16 or "
                        "bfloat16 with the library that wrote it, which knows its scales."
                    )
            widened = _read_bfloat16(path) if "BF16" in kinds.values() else {}
            return {
                key: widened[key] if key in widened else file.get_tensor(key) for key in kinds
            }, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} is damaged or is not a safetensors file: {error}") from error


def _read_bfloat16(path: PathLike) -> dict[str, np.ndarray]:
    """NumPy has no such type. It is the upper half of a float32."""
    return {
        key: (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])
        for key, tensor in safetensors.deserialize(Path(path).read_bytes())
        if tensor["dtype"] == "BF16"
    }


def read_archive(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays, metadata = _read_as_stored(path)
    of_tensors, of_header = metadata.pop("checksum", None), metadata.pop("header_checksum", None)
    is_header_sound = of_header in (None, str(_header_checksum(arrays, metadata)))
    _check_format(path, metadata.pop("format", None), metadata.pop("format_version", ""))
    if of_tensors and not (is_header_sound and of_tensors == str(_checksum(arrays))):
        what = "tensors are not those that were" if is_header_sound else "header is not the one that was"
        raise FileFormatError(
            f"{path} is damaged: its {what} saved. If you changed the file yourself, remove `checksum` from its "
            "metadata."
        )
    try:
        contents = {key: json.loads(value) for key, value in metadata.items()}
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from error
    migrate_archive(contents)
    return without_codes(arrays, path), contents


def _check_format(path: PathLike, name: str | None, version: str) -> None:
    if name != "jitnet":
        raise FileFormatError(
            f"{path} holds tensors but was not written by jitnet. Build the network and give it the tensors with "
            "net.load_state_dict(path)."
        )
    if version != str(FORMAT_VERSION):
        raise FileFormatError(
            f"{path} has format version {version}, and this jitnet reads version {FORMAT_VERSION}. Upgrade jitnet."
        )
