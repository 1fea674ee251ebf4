"""Where a network's numbers live and its plans run."""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from jitnet.core import checks, cpu
from jitnet.core.extras import require
from jitnet.engine.linker import Workspace
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.mirrors import mirror_of, on_host
from jitnet.engine.program import Program
from jitnet.engine.schedule import HostCall, Stage
from jitnet.kernels.tile import Tile

Script = tuple[int, list[Stage | HostCall]]  # the work in it, and its steps


class Device:
    """The CPU. `engine.gpu` has the other one."""

    name: ClassVar[str] = "cpu"
    uses_graphs = False  # CUDA graphs, which stay off until they have run on hardware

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

    def lanes(self, dtype: np.dtype) -> int:
        return cpu.vector_unit().lanes(dtype.itemsize)

    def panel_width(self, dtype: np.dtype) -> int:
        return cpu.vector_unit().panel_width(dtype.itemsize)

    def tile(self, dtype: np.dtype) -> int:
        return Tile.address(dtype)

    def link(self, stages: list[Stage], scripts: list[Script], plan: Any) -> tuple[list[Program], int]:
        """The programs, and the bytes of their workspace."""
        workspace = Workspace(stages, plan.capacity, plan.threads, plan.dtype)
        programs = [Program(steps, workspace, plan.counters, plan.threads, work) for work, steps in scripts]
        return programs, workspace.memory.nbytes


CPU = Device()


def device_named(name: str) -> Device:
    return CPU if checks.choice("device", name, ("cpu", "cuda")) == "cpu" else _gpu()


@functools.cache
def _gpu() -> Device:
    require("numba_cuda", "cuda", 'device="cuda"')
    from jitnet.engine.gpu import Gpu

    return Gpu()
