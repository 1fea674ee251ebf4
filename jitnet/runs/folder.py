"""The folder that a run writes."""

import glob
import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.errors import FileAccessError, MissingFileError
from jitnet.runs.output import csv_text
from jitnet.storage.files import PathLike, explained, write_atomically

MODEL, CHECKPOINT, CONFIG = "model.safetensors", "checkpoint.safetensors", "config.yaml"
_FILES = (MODEL, CHECKPOINT, CONFIG, "history.csv", "metrics.json", "report.html")


def plain(value: Any) -> Any:
    """As strict JSON holds it: lists for arrays, and null for a figure that is not defined."""
    if isinstance(value, Mapping):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value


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


class RunFolder:
    def __init__(self, path: PathLike | None, name: str, may_exist: bool) -> None:
        """Without a path, the first free one of runs/NAME, runs/NAME-2 and so on. Nothing is made yet."""
        candidates = (Path("runs", name + f"-{number}" * (number > 1)) for number in itertools.count(1))
        self.path = Path(path) if path is not None else next(each for each in candidates if not each.exists())
        with explained("use the run folder", self.path):
            if not may_exist and self.path.exists() and any(entry.suffix != ".part" for entry in self.path.iterdir()):
                raise FileAccessError(
                    f"{self.path} is not empty. Choose another --out, or add --overwrite or --resume."
                )

    def begin(self, config: str, *, is_resumed: bool) -> None:
        """Unless it is resumed, an earlier run's files go, so that none is taken for this one's."""
        with explained("make the run folder", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            for name in () if is_resumed else _FILES:
                (self.path / name).unlink(missing_ok=True)
        self.write(CONFIG, config)

    def write(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text.encode("utf-8", "replace"))

    def write_figures(self, history: Mapping[str, list[Any]], metrics: Mapping[str, Any]) -> None:
        columns = {name: values for name, values in history.items() if np.ndim(values[0]) == 0}
        self.write("history.csv", csv_text([("epoch", *columns), *zip(itertools.count(1), *columns.values())]))
        self.write("metrics.json", json.dumps(plain(metrics), indent=2) + "\n")
