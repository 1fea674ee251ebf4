"""The settings of one run of `jitnet train`."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic
import yaml
from pydantic import Field

from jitnet.core.errors import ConfigError, JitnetError
from jitnet.core.registry import suggest
from jitnet.runs.yaml_files import read_yaml
from jitnet.storage.files import PathLike

BUILT_IN_DATA = "digits"


class Config(pydantic.BaseModel):
    """None stands for a value that is chosen to suit the data. `docs/command-line.md` describes each key."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    data: str = BUILT_IN_DATA
    scale: float | None = Field(None, gt=0)
    validation: float | None = Field(None, ge=0, lt=1)
    model: Any = None
    loss: Any = "cross_entropy"
    optimizer: Any = "adam"
    lr: float | None = Field(None, gt=0)
    schedule: Any = "one_cycle"
    epochs: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)
    class_weight: Any = None
    metrics: list[str] | None = None
    callbacks: list[Any] = []
    seed: int = Field(0, ge=0)
    dtype: Literal["float32", "float64"] = "float32"
    device: str = "cpu"
    threads: int | None = Field(None, ge=1)

    def to_yaml(self) -> str:
        return yaml.safe_dump(
            self.model_dump(), sort_keys=False, default_flow_style=None, allow_unicode=True, width=120
        )


def load_config(path: PathLike | None, overrides: Mapping[str, Any]) -> Config:
    """The file's settings with the overrides on top. A path in the file is relative to the file."""
    settings = {} if path is None else read_yaml(path)
    if not isinstance(settings, dict):
        got = "nothing" if settings is None else f"a {type(settings).__name__}"
        raise ConfigError(f"{path} must hold lines of `key: value`, but holds {got}.")
    if path is not None and isinstance(settings.get("data"), str) and settings["data"] != BUILT_IN_DATA:
        settings["data"] = str(Path(path).parent / Path(settings["data"]).expanduser())
    try:
        return Config.model_validate({**settings, **overrides})
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    key = str(error["loc"][0])
    if error["type"] in ("extra_forbidden", "invalid_key"):
        raise ConfigError(f"{path} has an unknown key {key!r}. {suggest(key, Config.model_fields)}")
    where = f"--{key.replace('_', '-')}" if key in overrides else f"{path}: {key}"
    raise ConfigError(f"{where} {error['msg'].removeprefix('Input ')}, got {error['input']!r}.")


@contextlib.contextmanager
def at_key(key: str) -> Iterator[None]:
    """Say which key of the config an error is about."""
    try:
        yield
    except JitnetError as error:
        raise ConfigError(f"In the config's {key}: {error}") from None
