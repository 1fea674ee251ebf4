"""What the command line asks of a run, before the data has been seen."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitnet.core.errors import ConfigError
from jitnet.data.sources import kind_of
from jitnet.data.tables.features import TableInputs
from jitnet.networks.loading import damage_explained, load
from jitnet.networks.network import Network
from jitnet.runs.config import schema as configs
from jitnet.runs.config.assignments import parse_assignment
from jitnet.runs.config.schema import Config
from jitnet.runs.folder import CHECKPOINT, CONFIG, MODEL, latest_run, run_name
from jitnet.runs.recipe import Recipe, SeriesInputs
from jitnet.storage.archive import read_archive
from jitnet.storage.migration import migrate_run_config

# The checkpoint itself notices other data.
_MAY_CHANGE = ("epochs", "threads", "device", "precision", "test", "data", "time_limit", "quick")


@dataclass(frozen=True)
class Request:
    config: Config
    inner_values: dict[str, Any]  # from --set with dotted keys, which apply once the defaults are filled in
    out: Path | None
    earlier: Config | None  # of the run that is resumed
    earlier_inputs: TableInputs | None = None  # how that run has read its table, and must go on reading it

    def earlier_network(self) -> Network | None:
        path = self.out / CHECKPOINT if self.out and self.earlier else None
        return load(path, raw=True) if path and path.exists() else None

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
        stored = migrate_run_config(stored, is_table=kind_of(str(settings.get("data", stored.get("data")))) == "table")
        earlier = configs.checked(stored, {key: f"{out / CONFIG}: {key}" for key in stored})
        # A value that --set reaches into is stored with that change made.
        changed = {key.split(".")[0] for key in inner}
        config = configs.checked(
            stored | {key: value for key, value in settings.items() if key not in changed and value is not None}, places
        )
    elif resume and not (file or "data" in settings):
        raise ConfigError(f"There is no run to resume in {out or 'runs'}.")
    inputs = (_stored_inputs(out / CHECKPOINT) or _stored_inputs(out / MODEL)) if out and earlier else None
    return Request(config, inner, out, earlier, inputs)


def _stored_inputs(path: Path) -> TableInputs | None:
    if not path.exists():
        return None
    contents = read_archive(path)[1]
    with damage_explained(path):
        inputs = Recipe.model_validate(contents["recipe"]).inputs if "recipe" in contents else None
    if isinstance(inputs, SeriesInputs):
        return inputs.table
    return inputs if isinstance(inputs, TableInputs) else None
