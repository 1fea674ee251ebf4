"""The folder that a run writes."""

import csv
import io
import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.errors import FileAccessError
from jitnet.networks.network import Network
from jitnet.runs.config import Config
from jitnet.storage.files import PathLike, explained, write_atomically


def _plain(value: Any) -> Any:
    """As strict JSON holds it: lists for arrays, and null for a figure that is not defined."""
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    def __init__(self, path: PathLike | None, name: str, overwrite: bool) -> None:
        """Without a path, the first free one of runs/NAME, runs/NAME-2 and so on. Nothing is made yet."""
        candidates = (Path("runs", name + f"-{number}" * (number > 1)) for number in itertools.count(1))
        self.path = Path(path) if path is not None else next(each for each in candidates if not each.exists())
        with explained("use the run folder", self.path):
            if not overwrite and self.path.exists() and any(self.path.iterdir()):
                raise FileAccessError(f"{self.path} is not empty. Choose another --out, or add --overwrite.")

    def create(self) -> None:
        with explained("make the run folder", self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def write(self, config: Config, net: Network, history: Mapping[str, list[Any]], metrics: Mapping[str, Any]) -> None:
        net.save(self.path / "model.safetensors")
        columns = {name: values for name, values in history.items() if np.ndim(values[0]) == 0}
        table = io.StringIO()
        csv.writer(table, lineterminator="\n").writerows(
            [("epoch", *columns), *zip(itertools.count(1), *columns.values())]
        )
        texts = {
            "config.yaml": config.to_yaml(),
            "history.csv": table.getvalue(),
            "metrics.json": json.dumps(_plain(metrics), indent=2) + "\n",
        }
        for name, text in texts.items():
            write_atomically(self.path / name, text.encode())
