"""Devices by name."""

import functools

from jitnet.core import checks
from jitnet.core.extras import require
from jitnet.engine.device import CPU, Device


def device_named(name: str) -> Device:
    return CPU if checks.choice("device", name, ("cpu", "cuda")) == "cpu" else _gpu()


@functools.cache
def _gpu() -> Device:
    require("numba_cuda", "cuda", 'device="cuda"')
    from jitnet.engine.gpu import Gpu

    return Gpu()
