"""Finding the GPU's kernel for a CPU's."""

import functools
import importlib
import pkgutil

import numpy as np

from jitnet import cuda
from jitnet.core.compile import Kernel as CpuKernel
from jitnet.cuda.formulas import translated
from jitnet.cuda.runtime import TWINS, Kernel

for _module in pkgutil.iter_modules(cuda.__path__, "jitnet.cuda."):
    importlib.import_module(_module.name)  # which declares its twins


def has_counterpart(kernel: object) -> bool:
    """Of a kernel or a family. Fused kernels, and ways to divide work among a CPU's cores, have none."""
    return getattr(kernel, "is_portable", False) or getattr(kernel, "family", kernel) in TWINS


@functools.cache
def counterpart(kernel: CpuKernel, dtype: np.dtype) -> Kernel:
    if kernel.is_portable:
        return Kernel(translated(kernel.body, dtype))
    twin, scratch_for_each_block = TWINS[kernel.family]
    return Kernel(twin if kernel.family is kernel else twin(dtype, *kernel.given), dtype, scratch_for_each_block)
