"""The facts about a machine that a timing depends on."""

import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path

from jitnet.core import cache, cpu
from jitnet.core.errors import JitnetError
from jitnet.core.threads import get_threads
from jitnet.core.version import VERSION
from jitnet.engine.devices import device_named
from jitnet.engine.team import threading_layer

_CPU_INFO = Path("/proc/cpuinfo")


def is_installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def resident_bytes(field: str = "VmRSS", process: int | str = "self") -> int | None:
    """Now, or with "VmHWM" at the peak. Only Linux tells."""
    status = Path(f"/proc/{process}/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def _processor() -> str:
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _gpu() -> str:
    try:
        device_named("cuda")
    except JitnetError as error:
        return f"none: {error}"
    from jitnet.cuda.card import gpu_name

    return gpu_name()


def describe_machine(threads: int | None = None) -> dict[str, str]:
    unit = cpu.vector_unit()
    libraries = ("numba", "numpy", "torch", "jax", "onnxruntime")
    return {
        "jitnet": VERSION,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) if is_installed(name) else "not installed" for name in libraries},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{_processor()} ({cpu.name()})",
        "vector width": f"{unit.name}, {unit.lanes(4)} float32 values",
        "threads": str(threads or get_threads()),
        "threading layer": threading_layer(),
        "gpu": _gpu(),
        "cache folder": str(cache.folder()),
    }
