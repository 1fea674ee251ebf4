"""Moving flat weights some of the way to others."""

from collections.abc import Collection

import numpy as np

from jitnet.engine.operands import HERE
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels import copies

_WORK_PER_VALUE = 8


def add_blend(plan: Plan, shares: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    """Defer the call that does it. `shares` has one value for each step."""
    blocks = -(-target.size // copies.SUM_BLOCK)
    plan.defer(copies.blend_blocks, blocks, HERE, shares, source, target, work=_WORK_PER_VALUE * target.size)


class Blend:
    def __init__(self, store: ParameterStore, targets: Collection[Parameter], sources: Collection[Parameter]) -> None:
        plan = Plan(store, 1, _WORK_PER_VALUE * sum(each.size for each in targets), training=False)
        self._store, self._share = store, plan.array(1)
        for target, source in zip(targets, sources, strict=True):
            add_blend(plan, self._share, source.value.reshape(-1), target.value.reshape(-1))
        plan.run_deferred()
        (self._program,) = plan.link()
        self.nbytes = plan.nbytes

    def run(self, share: float) -> None:
        self._share[0] = share
        self._program.run(1)
        self._store.note_new_weights()
