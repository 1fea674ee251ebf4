"""Libraries that only some features need."""

import importlib
import importlib.util
from typing import Any

from jitnet.core.errors import MissingExtraError


def require(module: str, extra: str, feature: str) -> Any:
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(f"{feature} needs {module}, which is not installed: pip install 'jitnet[{extra}]'")
    return importlib.import_module(module)
