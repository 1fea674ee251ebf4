"""How large a network may be, which matters most when a file describes it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np

from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.core.memory_limit import require_memory
from jitnet.core.scopes import setting
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node

_MOST_LAYERS = 10_000
_values_left: ContextVar[int | None] = ContextVar("values_left", default=None)


def from_stored_values(count: int) -> AbstractContextManager[None]:
    """Networks built within the block may have this many parameters in all, whatever their description claims."""
    return setting(_values_left, count)


def require_room(parameters: Sequence[Parameter], dtype: np.dtype) -> None:
    count = sum(parameter.size for parameter in parameters)
    left = _values_left.get()
    if left is not None:
        if count > left:
            raise ShapeError(f"its weights do not fit the architecture, which needs {count - left:,} more values")
        _values_left.set(left - count)
    require_memory(2 * count * dtype.itemsize, f"{count:,} parameters and their gradients", "Use smaller layers.")


def count_layers(nodes: Sequence[Node]) -> int:
    """Each use of each, also within nested networks, through which a short description could multiply them."""
    count = sum(getattr(node.layer, "_layer_count", 1) for node in nodes if node.layer)
    if count > _MOST_LAYERS:
        raise ArgumentError(f"A network can have {_MOST_LAYERS:,} layers, and this one has {count:,}.")
    return count
