"""Finding the GPU's kernel for a CPU's."""

import functools
import importlib
import inspect

import numpy as np

from jitnet.core.compile import Kernel as CpuKernel
from jitnet.cuda.runtime import Kernel


@functools.cache
def counterpart(cpu_kernel: CpuKernel, dtype: np.dtype) -> Kernel:
    """For a kernel that closes over formulas, there is a function of the same name, which is given them."""
    body = cpu_kernel.body
    found = getattr(importlib.import_module(body.__module__.replace(".kernels.", ".cuda.")), body.__name__)
    return found if isinstance(found, Kernel) else found(dtype, **inspect.getclosurevars(body).nonlocals)
