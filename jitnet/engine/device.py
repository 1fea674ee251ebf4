"""Where a network's numbers live and its plans run."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from jitnet.engine.linker import Workspace
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.mirrors import mirror_of, on_host
from jitnet.engine.program import Program
from jitnet.engine.schedule import HostCall, Stage
from jitnet.kernels.tiles.float import FloatTile

Script = tuple[int, list[Stage | HostCall]]  # the work in it, and its steps


class Device:
    """The CPU. `engine.gpu` has the other one."""

    name: ClassVar[str] = "cpu"
    has_shards: ClassVar[bool] = True  # threads share out a stage, and take a few samples at a time through its calls

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike, *, resident: bool = False) -> np.ndarray:
        """An array that both Python and kernels may change. Any other that a plan is given must stay as it is.

        Python reaches a `resident` one only through `mirrors.on_host`, which spares a GPU copying it at each replay.
        """
        return aligned_zeros(shape, dtype)

    def adopt(self, array: np.ndarray) -> np.ndarray:
        """The array itself if it is this device's, or else a resident copy that is."""
        if (mirror_of(array) is None) == (self is CPU):
            return array
        twin = self.zeros(array.shape, array.dtype, resident=True)
        twin[...] = on_host(array)
        return twin

    def can_run(self, kernel: object) -> bool:
        """Of a kernel or a family of them."""
        return True

    def float_tile(self, dtype: np.dtype) -> FloatTile:
        """It suits any product, and rounds nothing."""
        return FloatTile(dtype)

    def link(self, stages: list[Stage], scripts: list[Script], plan: Any) -> tuple[list[Program], int]:
        """The programs, and the bytes of their workspace."""
        workspace = Workspace(stages, plan.capacity, plan.threads, plan.dtype)
        set_ups = [kernel for tile in plan.tiles for kernel in tile.around_replay]
        programs = [
            Program(steps, workspace, plan.counters, plan.faults, plan.threads, work, set_ups)
            for work, steps in scripts
        ]
        return programs, workspace.memory.nbytes


CPU = Device()
