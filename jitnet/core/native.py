"""From LLVM modules to addresses that can be called, by way of the disk cache."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from llvmlite import binding
from numba import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from jitnet.core import cache, cpu
from jitnet.core.scopes import setting

_addresses: dict[str, int] = {}
_seconds_compiling = 0.0
_listeners: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("compile_listeners", default=())
if hasattr(os, "register_at_fork"):  # a fork waits for another thread's compilation, which the child could not finish
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def on_compile(listener: Callable[[], None]) -> AbstractContextManager[None]:
    """Within the block, call `listener` before each compilation."""
    return setting(_listeners, (*_listeners.get(), listener))


def seconds_compiling() -> float:
    """In this process so far."""
    return _seconds_compiling


def _target_machine() -> binding.TargetMachine:
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if cpu.architecture() == "x86_64" else "default"
    return target.create_target_machine(cpu.name(), cpu.features(), opt=3, reloc=relocation, jit=True)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    _ = cpu_target.target_context  # making it registers the helper functions that Numba's code calls
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


def address_of(symbol: str, build: Callable[[], binding.ModuleRef], *, cached: bool = True) -> int:
    """The address of the function `symbol`. If neither memory nor disk has it, `build` makes its module."""
    if symbol in _addresses:
        return _addresses[symbol]
    with global_compiler_lock:
        if symbol not in _addresses:
            engine = _engine()
            code = cache.read_or_make(symbol, lambda: _compile(symbol, build)) if cached else _compile(symbol, build)
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[symbol] = engine.get_function_address(symbol)
    return _addresses[symbol]


def _compile(symbol: str, build: Callable[[], binding.ModuleRef]) -> bytes:
    global _seconds_compiling
    for listener in _listeners.get():
        listener()
    began = time.perf_counter()
    # NUMBA_DISABLE_JIT is for debugging one's own functions. Plans call kernels by address, so these must be compiled.
    is_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        module = build()
    finally:
        config.DISABLE_JIT = is_disabled
    # With one exported name, helpers compiled in different processes cannot collide.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"
    code = _target_machine().emit_object(module)
    _seconds_compiling += time.perf_counter() - began
    return code
