"""Writing a file so that a crash leaves the old one or the new one, never a part."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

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


def write_atomically(path: PathLike, contents: bytes) -> None:
    target = Path(path)
    draft = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.part"
    with explained("write", path):
        try:
            with draft.open("xb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
