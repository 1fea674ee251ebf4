"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jitnet.core.errors import FileAccessError, MissingFileError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def explained(action: str, path: PathLike) -> Iterator[None]:
    """Turn the system's errors into jitnet's, as in "Cannot read x: No such file or directory"."""
    try:
        yield
    except FileAccessError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"Cannot {action} {os.fspath(path)}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error."""
    target = Path(path)
    draft = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.part"
    with explained("write", path):
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_atomically(path: PathLike, contents: bytes) -> None:
    with atomic_file(path) as file:
        file.write(contents)


def remove_drafts(path: PathLike) -> None:
    """Those that a killed process left while it wrote `path`."""
    for draft in Path(path).parent.glob(f".{glob.escape(Path(path).name)}.????????.part"):
        draft.unlink(missing_ok=True)
