"""Reading YAML as people expect it to be read."""

import itertools
import re
from typing import Any

import yaml

from jitnet.core.errors import ConfigError
from jitnet.storage.files import PathLike, explained

_MOST_BYTES = 1 << 20
_MOST_VALUES = 200_000


def _count_values(node: yaml.Node, counted: dict[yaml.Node, int]) -> int:
    """With each alias written out, which can multiply them a billion times in a few lines."""
    if node not in counted:
        members = () if isinstance(node, yaml.ScalarNode) else node.value
        members = itertools.chain(*members) if isinstance(node, yaml.MappingNode) else members
        counted[node] = 1 + sum(_count_values(member, counted) for member in members)
    return counted[node]


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last without a word."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _count_values(node, {}) > _MOST_VALUES:
            raise ValueError(f"with its aliases written out, it has more than {_MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text, because it has no dot.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{where}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{where} is not UTF-8 text: {error.reason} at position {error.position}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where} cannot be read as YAML: {error}.") from None


def read_yaml(path: PathLike) -> Any:
    with explained("read", path), open(path, "rb") as file:
        text = file.read(_MOST_BYTES + 1)
    if len(text) > _MOST_BYTES:
        raise ConfigError(f"{path} is larger than the 1 MiB that a config may have. For data, use --data.")
    return parse_yaml(text, str(path))
