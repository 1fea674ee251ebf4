"""Reading YAML as people expect it to be read."""

import re
from pathlib import Path
from typing import Any

import yaml

from jitnet.core.errors import ConfigError
from jitnet.storage.files import PathLike, explained


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last without a word."""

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
        mend = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{where}{line}: {error.problem}.{mend}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{where} is not UTF-8 text: {error.reason} at position {error.position}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where} cannot be read as YAML: {error}.") from None


def read_yaml(path: PathLike) -> Any:
    with explained("read", path):
        return parse_yaml(Path(path).read_bytes(), str(path))
