"""`from_torch` and `to_torch`."""

from collections.abc import Mapping
from typing import Any

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError, MissingExtraError, ShapeError, UnknownNameError
from jitnet.core.extras import require
from jitnet.networks.graph import Graph
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, require_network
from jitnet.networks.state import own_key

_OLDEST_PYTORCH = "2.13"


def require_pytorch(purpose: str) -> Any:
    """Returns the `torch` module."""
    torch = require("torch", "peers", purpose)
    if torch.__version__ < _OLDEST_PYTORCH:  # which compares as a version, not as text
        raise MissingExtraError(f"{purpose} needs PyTorch {_OLDEST_PYTORCH} or newer, not {torch.__version__}.")
    return torch


def _require_module(module: Any, purpose: str) -> Any:
    torch = require_pytorch(purpose)
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"{purpose} takes a torch.nn.Module, got {type(module).__name__}.")
    return torch


def from_torch(module: Any, input_shape: Any, *, input_dtype: Any = None, **options: Any) -> Graph:
    """A `Graph` that predicts and trains as the module does, with a copy of its weights.

    Args:
        input_shape: That of one sample, channels last; a list of such; or a mapping from the names of the arguments.
        input_dtype: PyTorch's type for the input, or a list. By default, the first of float, int64 and bool that works.
        options: Those of `Graph`.
    """
    torch = _require_module(module, "from_torch")
    from jitnet.interop.pytorch.guessing import convert
    from jitnet.interop.pytorch.reading import Subject

    names = list(input_shape) if isinstance(input_shape, Mapping) else []
    is_list = isinstance(input_shape, list | tuple) and any(isinstance(each, list | tuple) for each in input_shape)
    given = input_shape.values() if names else input_shape if is_list else [input_shape]
    shapes = [() if each in ((), []) else checks.open_shape("input_shape", each) for each in given]
    types = list(input_dtype) if isinstance(input_dtype, list | tuple) else [input_dtype] * len(shapes)
    types = [getattr(torch, each, each) if isinstance(each, str) else each for each in types]
    if not all(isinstance(each, torch.dtype | None) for each in types):
        raise ArgumentError(f'input_dtype must be a type of PyTorch or its name, such as "int64", got {input_dtype!r}.')
    if len(types) != len(shapes):
        raise ArgumentError(f"input_dtype needs an entry for each of the {len(shapes)} inputs, got {len(types)}.")
    subject = Subject(module, lambda tensors: ((), dict(zip(names, tensors, strict=True))) if names else (tensors, {}))
    return convert(subject, shapes, types, options).net


def to_torch(net: Network, module: Any) -> Any:
    """Copy the weights and statistics into the module that the network came from, or one like it, and return it."""
    torch, state = _require_module(module, "to_torch"), require_network(net).state_dict()
    held, found = internals_of(net).parameters, {}
    for name, tensor in (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ):
        if key := own_key(name, state) or (own_key(f"0.{name}", state) if "." not in name else None):
            if tuple(tensor.shape) != state[key].shape:
                raise ShapeError(f"{name!r} is {tuple(tensor.shape)} in the module, but {state[key].shape} here.")
            found[key] = tensor
    if missing := [key for key, each in held.items() if key not in found and each.trainable]:
        raise UnknownNameError(f"The module has no place for {missing}. Is it the one that the network came from?")
    with torch.no_grad():
        for key, tensor in found.items():
            tensor.copy_(torch.from_numpy(state[key]))
    return module
