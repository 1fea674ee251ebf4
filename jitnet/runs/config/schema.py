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
from jitnet.data.sources import BUILT_IN_DATA
from jitnet.data.tables.cells import TextStyle
from jitnet.runs.config.yaml_files import read_yaml
from jitnet.storage.files import PathLike

ROW_KEYS = ("split", "target_scale", "blend", "text", "text_encoder")  # for a table in which each row is a sample
FORECAST_KEYS = ("season", "known", "every", "repeats", "absent", "smoothing")
TABLE_KEYS = (
    "drop",
    "categorical",
    "group",
    "window",
    "horizon",
    "scaling",
    "forecast",
    *FORECAST_KEYS,
    "folds",
    *ROW_KEYS,
    "encoding",
    "header",
    "decimal",
    "date_order",
    "missing",
    "sheet",
)
_LISTS = ("drop", "known", "categorical", "text", "missing", "metrics", "callbacks")


class Config(pydantic.BaseModel):
    """None stands for a value that is chosen to suit the data. `docs/command-line.md` describes each key."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    data: str = BUILT_IN_DATA
    test: str | None = None
    target: str | int | None = None
    task: Literal["classification", "regression"] | None = None
    drop: list[str | int] = []
    categorical: list[str | int] = []
    text: list[str | int] = []
    text_encoder: str | None = None
    group: str | int | list[str | int] | None = None
    window: int | None = Field(default=None, ge=1)
    horizon: int | None = Field(default=None, ge=1)
    scaling: Literal["training", "window"] | None = None
    forecast: int | None = Field(default=None, ge=1)
    season: int | None = Field(default=None, ge=1)
    known: list[str | int] = []
    every: str | None = None
    repeats: Literal["sum", "mean"] | None = None
    absent: Literal["zero", "gap"] | None = None
    smoothing: bool | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    missing: list[str | int | float] = []
    sheet: str | int | None = None
    image_size: int | list[int] | None = None
    scale: float | None = Field(default=None, gt=0)
    augment: dict[str, Any] | Literal[False] | None = None
    validation: float | None = Field(default=None, ge=0, lt=1)
    folds: int | None = Field(default=None, ge=1, le=100)
    quick: bool | None = None
    split: Literal["auto", "random"] | None = None
    target_scale: Literal["linear", "log"] | None = None
    blend: bool | None = None
    model: Any = None
    freeze: list[str | int] = []
    loss: Any = None
    optimizer: Any = None
    lr: float | None = Field(default=None, gt=0)
    schedule: Any = "one_cycle"
    algorithm: Literal["bptt", "rtrl"] = "bptt"
    truncate: int | None = Field(default=None, ge=1)
    epochs: int | None = Field(default=None, ge=1)
    batch_size: int | None = Field(default=None, ge=1)
    time_limit: float | None = Field(default=None, gt=0)
    class_weight: Any = None
    metrics: list[str] | None = None
    callbacks: list[Any] | None = None
    seed: int = Field(default=0, ge=0)
    dtype: Literal["float32", "float64"] = "float32"
    precision: Literal["full", "bf16"] = "full"
    device: str = "cpu"
    threads: int | None = Field(default=None, ge=1)

    @pydantic.field_validator("group")
    @classmethod
    def _alone_if_one(cls, group: Any) -> Any:
        return group[0] if isinstance(group, list) and len(group) == 1 else group

    @property
    def groups(self) -> list[str | int]:
        return self.group if isinstance(self.group, list) else [] if self.group is None else [self.group]

    def with_defaults(self, chosen: Mapping[str, Any]) -> "Config":
        return self.model_copy(update={key: value for key, value in chosen.items() if getattr(self, key) is None})

    def model_is(self, kind: str) -> bool:
        return kind in (self.model, isinstance(self.model, Mapping) and self.model.get("type"))

    @property
    def has_usual_loss(self) -> bool:
        """Whether training aims at the mean or at the true probabilities, as the baselines do."""
        kind = self.loss.get("type") if isinstance(self.loss, Mapping) else self.loss
        return kind in (None, "mse", "cross_entropy") and not self.class_weight

    def text_style(self) -> TextStyle:
        missing, sheet = tuple(map(str, self.missing)), None if self.sheet is None else str(self.sheet)
        return TextStyle(self.encoding, self.header, self.decimal, self.date_order, missing, sheet)

    def to_yaml(self) -> str:
        """Without the keys that are empty."""
        settings = {
            key: value
            for key, value in self.model_dump().items()
            if value is not None and (value != [] or key in ("callbacks", "metrics"))
        }
        return yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def with_absolute_paths(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        is_file = key in ("data", "test") or (key == "target" and str(value).lower().endswith(".npy"))
        is_file |= key == "text_encoder" and isinstance(value, str) and (folder / Path(value).expanduser()).exists()
        return is_file and isinstance(value, str) and value != BUILT_IN_DATA

    return {
        key: str((folder / Path(value).expanduser()).resolve()) if is_path(key, value) else value
        for key, value in settings.items()
    }


def read_settings(path: PathLike) -> dict[str, Any]:
    """A path in the file is relative to the file."""
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        got = "nothing" if settings is None else f"a {type(settings).__name__}"
        raise ConfigError(f"{path} must hold lines of `key: value`, but holds {got}. For data, use --data.")
    return with_absolute_paths(settings, Path(path).parent)


def checked(settings: Mapping[str, Any], places: Mapping[str, str]) -> Config:
    """`places` says where each key was given, as the start of a sentence about its value."""
    listed = {
        key: [value] for key, value in settings.items() if key in _LISTS and isinstance(value, str | int | float | dict)
    }
    try:
        return Config.model_validate({**settings, **listed})
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    key = str(error["loc"][0])
    if error["type"] in ("extra_forbidden", "invalid_key"):
        where = places.get(key, "The config").removesuffix(key).rstrip(": ")
        raise ConfigError(f"{where} has an unknown key {key!r}. {suggest(key, Config.model_fields)}")
    raise ConfigError(f"{places.get(key, key)} {error['msg'].removeprefix('Input ')}, got {error['input']!r}.")


@contextlib.contextmanager
def at_key(key: str) -> Iterator[None]:
    """Say which key of the config an error is about."""
    try:
        yield
    except JitnetError as error:
        raise ConfigError(f"In the config's {key}: {error}") from None
