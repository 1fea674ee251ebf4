"""Where a network's numbers live and its plans run."""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from jitnet.core import checks, cpu
from jitnet.core.extras import require
from jitnet.engine.linker import Workspace
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.program import Program
from jitnet.engine.schedule import HostCall, Stage
from jitnet.kernels.tile import Tile

Script = tuple[int, list[Stage | HostCall]]  # the work in it, and its steps


class Device:
    """The CPU. `engine.gpu` has the other one."""

    name: ClassVar[str] = "cpu"
    uses_graphs = False  # CUDA graphs, which stay off until they have run on hardware

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """An array that both Python and kernels may change. Any other that a plan is given must stay as it is."""
        return aligned_zeros(shape, dtype)

    def adopt(self, array: np.ndarray) -> np.ndarray:
        """The array itself if it is like those from `zeros`, or else a copy that is."""
        return array

    def lanes(self, dtype: np.dtype) -> int:
        return cpu.vector_unit().lanes(dtype.itemsize)

    def panel_width(self, dtype: np.dtype) -> int:
        return cpu.vector_unit().panel_width(dtype.itemsize)

    def tile(self, dtype: np.dtype) -> int:
        return Tile.address(dtype)

    def link(self, stages: list[Stage], scripts: list[Script], plan: Any) -> list[Program]:
        workspace = Workspace(stages, plan.capacity, plan.threads, plan.dtype)
        return [Program(steps, workspace, plan.counters, plan.threads, work) for work, steps in scripts]


CPU = Device()


def device_named(name: str) -> Device:
    return CPU if checks.choice("device", name, ("cpu", "cuda")) == "cpu" else _gpu()


@functools.cache
def _gpu() -> Device:
    require("numba_cuda", "cuda", 'device="cuda"')
    from jitnet.engine.gpu import Gpu

    return Gpu()
