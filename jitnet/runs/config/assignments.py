"""`--set KEY=VALUE`"""

from collections.abc import Mapping
from typing import Any

from jitnet.core.errors import ConfigError
from jitnet.runs.config.schema import Config, checked
from jitnet.runs.config.yaml_files import parse_yaml


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise ConfigError(f"--set takes KEY=VALUE, such as optimizer.weight_decay=1e-4, got {text!r}.")
    return key.strip(), parse_yaml(value, f"--set {key}")


def with_inner_values(config: Config, assignments: Mapping[str, Any]) -> Config:
    """With values such as "model.0.units" replaced."""
    settings = config.model_dump()
    for dotted, value in assignments.items():
        holder: Any = settings
        for depth, part in enumerate(parts := dotted.split("."), 1):
            key: Any = part
            if isinstance(holder, list):
                if not (part.removeprefix("-").isdecimal() and -len(holder) <= int(part) < len(holder)):
                    raise ConfigError(f"--set {dotted}: expected a position from 0 to {len(holder) - 1}, got {part!r}.")
                key = int(part)
            if depth == len(parts):
                holder[key] = value
                break
            inner = holder[key] if isinstance(holder, list) else holder.get(key)
            if not isinstance(inner, dict | list):
                holder[key] = {"type": inner} if isinstance(inner, str) else {}
            holder = holder[key]
    return checked(settings, {key.split(".")[0]: f"--set {key.split('.')[0]}" for key in assignments})
