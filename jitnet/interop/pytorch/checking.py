"""Compares a converted network with its module: the outputs in each mode, and the gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.noise import QUIET_NORMAL, QUIET_UNIFORM
from jitnet.interop.pytorch.reading import Subject, name_of
from jitnet.interop.pytorch.weights import as_array
from jitnet.networks.network import Network, one_or_list
from jitnet.products import winograd

if TYPE_CHECKING:
    from jitnet.interop.pytorch.conversion import Conversion

_TOLERANCE = 1e-3  # between two float32 engines


class Quiet(TorchDispatchMode):
    """Fixed numbers in place of PyTorch's draws. Dropout then changes nothing."""

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        name, result = name_of(function), function(*given, **(named or {}))
        if torch.Tag.nondeterministic_seeded not in function.tags or not torch.is_tensor(result):
            return result
        declared = function._schema.arguments
        own = {each.name: each.default_value for each in declared}
        own |= dict(zip(own, given, strict=False)) | (named or {})
        if name == "bernoulli":
            return result.copy_(own.get("p", given[0]))
        if name in ("normal", "randn", "randn_like"):
            return result.copy_(own.get("mean", 0) + QUIET_NORMAL * own.get("std", 1))
        if name in ("uniform", "rand", "rand_like"):
            return result.fill_(own.get("from", 0) + QUIET_UNIFORM * (own.get("to", 1) - own.get("from", 0)))
        return result


def _is_close(ours: np.ndarray, theirs: np.ndarray, scale: float = 0.0) -> bool:
    is_number = np.isfinite(theirs)  # PyTorch gives NaN in places, such as a row that is wholly masked
    gap = np.linalg.norm(np.float64(ours[is_number]) - theirs[is_number]) if ours.shape == theirs.shape else np.inf
    return bool(gap <= _TOLERANCE * max(float(np.linalg.norm(np.float64(theirs[is_number]))), scale))


def _differences(conversion: "Conversion", net: Network, subject: Subject, inputs: Sequence[Tensor]) -> Iterator[str]:
    """In the module's present mode. It leaves the gradients on the module."""
    in_training = conversion.is_for_one_mode or subject.module.training
    net.load_state_dict({key: as_array(each) for key, each in conversion.tensors.items()})
    subject.zero_grad()
    with Quiet(), torch.set_grad_enabled(in_training):
        expected = subject(*(each.clone() for each in inputs))
    arrays = one_or_list(conversion.arrays_of(inputs))
    outputs = net.forward(arrays, training=True) if in_training else net.predict(arrays)
    leaves = [torch.from_numpy(each).requires_grad_() for each in (outputs if len(expected) > 1 else [outputs])]
    results, mode = conversion.tensors_of(leaves), " in training" * (in_training and not conversion.is_for_one_mode)
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if not _is_close(as_array(ours), as_array(theirs), 1e-3):
            yield f"output {index}{mode}" if len(results) > 1 else f"the output{mode}"
    pairs = [pair for pair in zip(results, expected, strict=True) if pair[1].requires_grad]
    if not pairs:
        return
    generator = torch.Generator().manual_seed(0)
    slopes = [torch.randn(theirs.shape, generator=generator) for _, theirs in pairs]
    for side in zip(*pairs, strict=True):
        torch.autograd.backward(side, [slope.to(each.dtype) for slope, each in zip(slopes, side, strict=True)])
    net.backward(one_or_list([as_array(torch.zeros_like(x) if x.grad is None else x.grad) for x in leaves]))
    wanted = {key: as_array(each.grad.to_dense()) for key, each in conversion.tensors.items() if each.grad is not None}
    gradients, largest = net.gradients(), max((np.linalg.norm(np.nan_to_num(x)) for x in wanted.values()), default=0)
    for key, theirs in wanted.items():
        if not _is_close(gradients[key], theirs, 1e-3 * float(largest)):
            yield f"the gradient of {key}"


def _in_each_mode(conversion: "Conversion", net: Network, subject: Subject, inputs: Sequence[Tensor]) -> list[str]:
    found: list[str] = []
    for enter in conversion.modes:
        enter()
        found += _differences(conversion, net, subject, inputs)
    return found


def check(conversion: "Conversion", subject: Subject, inputs: Sequence[Tensor]) -> None:
    """It uses up both: the conversion must be quiet, and the module's statistics and type may change."""
    with torch.random.fork_rng([]), torch.enable_grad():
        found = _in_each_mode(conversion, conversion.net, subject, inputs)
        if found:  # rounding can put a value on the other side of a kink, and a small batch's statistics magnify it
            # Winograd's method moves an exact zero, as on a black background, off ReLU's kink even in float64.
            with winograd.suspended(), contextlib.suppress(RuntimeError):  # a module with a type of its own
                for tensor in conversion.tensors.values():
                    tensor.grad, tensor.data = None, tensor.data.double()
                doubled = [each.double() if each.is_floating_point() else each for each in inputs]
                found = _in_each_mode(conversion, conversion.net.astype("float64"), subject.double(), doubled)
    if found:
        raise ConversionError(
            f"The converted network differs from the module in {', '.join(found[:4])}{' and more' * (len(found) > 4)}. "
            "A backward pass or a hook of its own, and a branch on a size, are the usual causes."
        )
