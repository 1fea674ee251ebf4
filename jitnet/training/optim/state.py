"""What an optimizer remembers, and what it is given to trace its calls."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import StateError
from jitnet.core.memory_limit import require_memory
from jitnet.engine.mirrors import on_host
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import updates


@dataclass(eq=False)
class State:
    steps: int = 0
    epochs: int = 0
    averaged: int = 0  # the updates in the average of the weights
    # "slot0", …, "accumulated" and "average", like the flat weights
    per_weight: dict[str, np.ndarray] = field(default_factory=dict)
    shaped: dict[str, np.ndarray] = field(default_factory=dict)
    pending_batches: int = 0
    pending_weight: float = 0.0
    # The steps that each parameter sat out while frozen, which its bias corrections must not count
    missed: dict[str, int] = field(default_factory=dict)

    def array(self, plan: Plan, name: str, shape: Shape | int) -> np.ndarray:
        """Zeros at first, and saved with checkpoints. A number for `shape` is the size of the flat weights."""
        held = self.per_weight if isinstance(shape, int) else self.shaped
        if name in held:
            held[name] = plan.device.adopt(held[name])
        else:
            taken = plan.store.nbytes + sum(each.nbytes for each in (self.per_weight | self.shaped).values())
            require_memory(
                taken + int(np.prod(shape)) * plan.dtype.itemsize,
                "The weights, their gradients and the optimizer's state",
                "Use smaller layers, or an optimizer with less state, such as SGD.",
            )
            held[name] = plan.device.zeros(shape, plan.dtype, resident=True)
        if held is self.shaped and held[name].shape != shape:
            raise StateError(f"The optimizer's state {name!r} has shape {held[name].shape}, not {shape}.")
        return held[name]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            kind: {name: on_host(each) for name, each in getattr(self, kind).items()}
            for kind in ("per_weight", "shaped")
        }


@dataclass
class Group:
    """Parameters with one optimizer, one schedule and one count of steps."""

    parameters: dict[str, Parameter]
    segments: np.ndarray  # where they lie in the flat arrays (see `kernels.updates`)
    used: np.ndarray  # the rows to update, if it is a sparse table
    table: np.ndarray  # a row of settings for each step, which ends with the optimizer's `_coefficients`
    values: np.ndarray
    gradients: np.ndarray  # after accumulation
    squares: np.ndarray  # the shards' sums of squared gradients, if the norm is clipped
    state: State


def segments_of(parameters: list[Parameter], base: int) -> np.ndarray:
    ends = np.cumsum([-(-parameter.size // updates.LINE) for parameter in parameters])
    rows = zip([0, *ends[:-1]], ends, parameters, strict=True)
    return np.array([(first, last, p.offset - base, p.size, p.is_weight) for first, last, p in rows], np.int64)
