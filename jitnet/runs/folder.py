"""The folder that a run writes."""

import contextlib
import glob
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jitnet.core.errors import FileAccessError, MissingFileError
from jitnet.runs.folder_lock import LOCK, locked
from jitnet.runs.safe_text import csv_text
from jitnet.storage.files import PathLike, explained, write_atomically

MODEL, CHECKPOINT, CONFIG = "model.safetensors", "checkpoint.safetensors", "config.yaml"
_FILES = (MODEL, CHECKPOINT, CONFIG, "history.csv", "metrics.json", "report.html")


def plain(value: Any) -> Any:
    """As strict JSON holds it: lists for arrays, and null for a metric that is not defined."""
    if isinstance(value, Mapping):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def checkpoint_name(fit: int) -> str:
    """A run of several fits has a checkpoint for each."""
    return CHECKPOINT.replace(".", f"-{fit + 1}.") if fit else CHECKPOINT


def model_file(path: PathLike) -> PathLike:
    if Path(path, CHECKPOINT).exists() and not Path(path, MODEL).exists():
        raise MissingFileError(f"The run in {path} is not finished. Go on with: jitnet train --resume --out {path}")
    return Path(path, MODEL) if Path(path).is_dir() else path


def run_name(data: str) -> str:
    return Path(data).resolve().name.lstrip(".").split(".")[0] or "run"


def latest_run(name: str | None) -> Path | None:
    """The most recently begun one in runs/, of this name or of any."""
    found = Path("runs").glob(f"{glob.escape(name or '')}*/{CONFIG}")
    own = [path for path in found if not name or re.fullmatch(rf"{re.escape(name)}(-\d+)?", path.parent.name)]
    return max(own, key=lambda path: path.stat().st_mtime_ns).parent if own else None


def _make(folder: Path) -> bool:
    """Of several processes that try at once, one gets True."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def claim(given: PathLike | None, name: str, may_exist: bool) -> Iterator["RunFolder"]:
    """A folder for this process alone: without a path, the first free one of runs/NAME, runs/NAME-2 and so on.

    A run that writes nothing leaves no folder.
    """
    numbered = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    with contextlib.ExitStack() as stack:
        for path in numbered if given is None else [Path(given)]:
            with explained("make the run folder", path):
                missing = [folder for folder in (path, *path.parents) if not folder.exists()]
                if _make(path):
                    stack.callback(_remove_unused, missing)
                    break
        with explained("use the run folder", path):
            try:
                stack.enter_context(locked(path))
            except filelock.Timeout:
                stack.pop_all()
                raise FileAccessError(f"Another run is using {path}. Wait for it, or choose another --out.") from None
            if not may_exist and any(entry.suffix not in (".part", ".lock") for entry in path.iterdir()):
                raise FileAccessError(f"{path} is not empty. Choose another --out, or add --overwrite or --resume.")
        yield RunFolder(path)


def _remove_unused(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            if [entry.name for entry in folder.iterdir()] == [LOCK]:
                (folder / LOCK).unlink()
            folder.rmdir()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self, config: str, *, is_resumed: bool) -> None:
        """Unless it is resumed, an earlier run's files go, so that none is taken for this one's."""
        with explained("use the run folder", self.path):
            later = [
                path.name for path in self.path.iterdir() if re.fullmatch(r"checkpoint-\d+\.safetensors", path.name)
            ]
            for name in () if is_resumed else (*later, *_FILES):
                (self.path / name).unlink(missing_ok=True)
        self.write(CONFIG, config)

    def write(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text.encode("utf-8", "replace"))

    def write_metrics(self, history: Mapping[str, list[Any]], metrics: Mapping[str, Any]) -> None:
        columns = {name: values for name, values in history.items() if np.ndim(values[0]) == 0}
        rows = ((epoch, *row) for epoch, row in enumerate(zip(*columns.values(), strict=False), 1))
        self.write("history.csv", csv_text([("epoch", *columns), *rows]))
        self.write("metrics.json", json.dumps(plain(metrics), indent=2) + "\n")
