"""Finds what a module's forward pass does besides computing its outputs. A network could not do that."""

import inspect
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.reading import Subject

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_DEPTH = 4  # to which attributes of attributes are followed
_PYTHONS_RANDOMNESS = "Python's or NumPy's random numbers"


def refuse_side_effects(subject: Subject, examples: Sequence[Sequence[Tensor]]) -> None:
    """In the module's present mode, given two different sets of inputs.

    The first call may fill caches. Whatever the second changes is state.
    """
    norms = [each for each in subject.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    statistics = {x: x.clone() for norm in norms for x in norm.buffers(recurse=False)}
    states, kind = [], type(subject.module).__name__
    with torch.no_grad(), torch.random.fork_rng([]):
        for inputs in examples:
            given = [x.clone() for x in inputs]
            subject(*given)
            if any(x._version for x in given):
                raise ConversionError(f"{kind}.forward writes to its input, which a network cannot. Clone it first.")
            states.append(dict(_state(subject.module, statistics)))
        for x, before in statistics.items():
            x.copy_(before)
    changed = [name for name in states[0] | states[1] if states[0].get(name) != states[1].get(name)]
    changed = [name for name in changed if f"{name} in place" not in changed]
    if any(name.startswith(_PYTHONS_RANDOMNESS) for name in changed):
        raise ConversionError(
            f"{kind}.forward draws {_PYTHONS_RANDOMNESS}, of which a network would keep one draw. Use torch.rand."
        )
    if changed:
        raise ConversionError(
            f"{kind}.forward changes {', '.join(changed[:4])}, and a network has no such state. Return the value as "
            "another output, or use jn.accelerate."
        )


def _state(root: nn.Module, statistics: Any) -> Iterator[tuple[str, Any]]:
    """A fingerprint of each attribute of each module, and of the random generators within their reach."""
    yield _PYTHONS_RANDOMNESS, pickle.dumps((random.getstate(), np.random.get_state()))
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if x not in statistics:
                yield f"{prefix}{name} in place", x._version
                yield prefix + name, _fingerprint(x, 0)
        forward = inspect.unwrap(type(module).forward)
        used = getattr(getattr(forward, "__code__", None), "co_names", ())
        outside = {name: forward.__globals__.get(name) for name in used}
        for name, value in (outside | vars(module)).items():
            if isinstance(value, _GENERATORS):
                yield f"{_PYTHONS_RANDOMNESS} in {prefix}{name}", pickle.dumps(value)
            elif name in vars(module) and name not in vars(nn.Module()):
                yield prefix + name, _fingerprint(value, _DEPTH)


def _fingerprint(value: Any, depth: int) -> Any:
    if isinstance(value, Tensor):
        return value.shape, hash(value.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    if isinstance(value, (np.ndarray, np.generic, *_GENERATORS)):
        return pickle.dumps(value)
    if isinstance(value, int | float | str | None):
        return repr(value)
    if not depth or callable(value) or inspect.ismodule(value):
        return None
    if isinstance(value, dict):
        return [(repr(key), _fingerprint(each, depth - 1)) for key, each in value.items()]
    if isinstance(value, Sequence | set):
        return [_fingerprint(each, depth - 1) for each in value]
    return _fingerprint(getattr(value, "__dict__", None), depth - 1)
