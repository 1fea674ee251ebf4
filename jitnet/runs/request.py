"""What the command line asks of a run, before the data has been seen."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitnet.core.errors import ConfigError
from jitnet.runs import config as configs
from jitnet.runs.assignments import parse_assignment
from jitnet.runs.config import Config
from jitnet.runs.folder import CHECKPOINT, CONFIG, latest_run, run_name

# The checkpoint itself notices other data.
_MAY_CHANGE = ("epochs", "threads", "device", "precision", "test", "data", "time_limit", "quick")


@dataclass(frozen=True)
class Request:
    config: Config
    inner_values: dict[str, Any]  # from --set with dotted keys, which apply once the defaults are filled in
    out: Path | None
    earlier: Config | None  # of the run that is resumed

    @property
    def is_of_first_release(self) -> bool:
        """Whether it resumes a series that was begun with missing values as the mean, and must go on so."""
        return bool(self.earlier and self.earlier.window and not (self.earlier.scaling or self.earlier.forecast))

    def require_unchanged(self, config: Config) -> None:
        for key in Config.model_fields if self.earlier else ():
            if key not in _MAY_CHANGE and (then := getattr(self.earlier, key)) != (now := getattr(config, key)):
                raise ConfigError(f"The run in {self.out} began with {key}: {then}, so it cannot go on with {now}.")


def make_request(
    file: Path | None, options: Mapping[str, Any], assignments: Sequence[str], out: Path | None, resume: bool
) -> Request:
    """Options win over --set, that over the file, and the file over the config of a run that is resumed."""
    assigned = dict(map(parse_assignment, assignments))
    inner = {key: assigned.pop(key) for key in list(assigned) if "." in key}
    in_file = configs.read_settings(file) if file else {}
    settings = in_file | configs.with_absolute_paths({**assigned, **options}, Path())
    if any(re.match(r"model\.-?\d", key) for key in inner) and not {"model", "window"} & settings.keys():
        settings["quick"] = True  # whose model is a list of layers
    places = {key: f"{file}: {key}" for key in in_file} | {key: f"--set {key}" for key in assigned}
    places |= {key: f"--{key.replace('_', '-')}" for key in options}
    config, earlier = configs.checked(settings, places), None
    if resume and out is None:
        out = (
            file.parent
            if file and (file.parent / CHECKPOINT).exists()
            else latest_run(run_name(config.data) if "data" in settings else None)
        )
    if resume and out and (out / CONFIG).exists():
        stored = configs.read_settings(out / CONFIG)
        earlier = configs.checked(stored, {key: f"{out / CONFIG}: {key}" for key in stored})
        # A value that --set reaches into is stored with that change made.
        changed = {key.split(".")[0] for key in inner}
        config = configs.checked(
            stored | {key: value for key, value in settings.items() if key not in changed and value is not None}, places
        )
    elif resume and not (file or "data" in settings):
        raise ConfigError(f"There is no run to resume in {out or 'runs'}.")
    return Request(config, inner, out, earlier)
