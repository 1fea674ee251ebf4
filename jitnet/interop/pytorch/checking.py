"""Compares a converted network with its module: the outputs in each mode, and the gradients."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jitnet.core.errors import ConversionError, JitnetError
from jitnet.interop.pytorch.noise import QUIET_NORMAL, QUIET_UNIFORM
from jitnet.interop.pytorch.reading import Subject, name_of
from jitnet.interop.pytorch.weights import as_array
from jitnet.networks.network import Network, one_or_list
from jitnet.products import winograd

if TYPE_CHECKING:
    from jitnet.interop.pytorch.conversion import Conversion

_TOLERANCE = 1e-3  # between two float32 engines
_TINY_BATCH_TOLERANCE = 1e-2  # in training, where its statistics magnify rounding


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


def _is_close(ours: np.ndarray, theirs: np.ndarray, scale: float = 0.0, tolerance: float = _TOLERANCE) -> bool:
    is_number = np.isfinite(theirs)  # PyTorch gives NaN in places, such as a row that is wholly masked
    gap = np.linalg.norm(np.float64(ours[is_number]) - theirs[is_number]) if ours.shape == theirs.shape else np.inf
    return bool(gap <= tolerance * max(float(np.linalg.norm(np.float64(theirs[is_number]))), scale))


class Probe(NamedTuple):
    """Inputs at a size for which the exported graph may not hold."""

    size: str  # as in "a batch of 1"
    inputs: Sequence[Tensor]


def _outputs(conversion: "Conversion", net: Network, in_training: bool, inputs: Sequence[Tensor]) -> list[Tensor]:
    net.load_state_dict({key: as_array(each) for key, each in conversion.tensors.items()}, channels_last=True)
    arrays = one_or_list(conversion.arrays_of(inputs))
    outputs = net.forward(arrays, training=True) if in_training else net.predict(arrays)
    return list(map(torch.from_numpy, outputs if len(conversion.results) > 1 else [outputs]))


def _differences(conversion: "Conversion", net: Network, subject: Subject, inputs: Sequence[Tensor]) -> Iterator[str]:
    """In the module's present mode. It leaves the gradients on the module."""
    in_training = subject.module.training
    leaves = [each.requires_grad_() for each in _outputs(conversion, net, in_training, inputs)]
    inputs = [each.detach().requires_grad_(in_training and each.is_floating_point()) for each in inputs]
    subject.zero_grad()
    with Quiet(), torch.set_grad_enabled(in_training):
        expected = subject(*inputs)
    results, mode = conversion.tensors_of(leaves), " in training" if in_training else ""
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if not _is_close(as_array(ours), as_array(theirs), 1e-3):
            yield f"output {index}{mode}" if len(results) > 1 else f"the output{mode}"
    pairs = [pair for pair in zip(results, expected, strict=True) if pair[1].requires_grad]
    if not pairs:
        return
    generator = torch.Generator().manual_seed(0)
    slopes = [torch.randn(theirs.shape, generator=generator) for _, theirs in pairs]
    own_side, their_side = zip(*pairs, strict=True)
    torch.autograd.backward(own_side, slopes)
    if learned := [each for each in subject.parameters() if each.requires_grad]:
        torch.autograd.backward(their_side, slopes, retain_graph=True, inputs=learned)
    try:
        torch.autograd.backward(their_side, slopes, inputs=[each for each in inputs if each.requires_grad])
    except RuntimeError:  # no input is a float, or PyTorch lacks a derivative that the weights do not need
        inputs = [each.detach() for each in inputs]
    of_inputs = net.backward(one_or_list(list(map(as_array, map(_gradient_of, leaves)))))
    wanted = {key: as_array(each.grad.to_dense()) for key, each in conversion.tensors.items() if each.grad is not None}
    gradients, largest = net.gradients(), max((np.linalg.norm(np.nan_to_num(x)) for x in wanted.values()), default=0)
    for key, theirs in wanted.items():
        if not _is_close(gradients[key], theirs, 1e-3 * float(largest)):
            yield f"the gradient of {key}"
    expected = conversion.arrays_of(list(map(_gradient_of, inputs)))
    for index, ours in enumerate(of_inputs if len(inputs) > 1 else [of_inputs]):
        if inputs[index].requires_grad and not _is_close(ours, expected[index], 1e-3):
            yield f"the gradient of input {index}" if len(inputs) > 1 else "the gradient of the input"


def _gradient_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad


def _differs_at(conversion: "Conversion", subject: Subject, inputs: Sequence[Tensor]) -> bool:
    """In the values of the outputs, which `squeeze` may have given other shapes."""
    try:
        results = conversion.tensors_of(_outputs(conversion, conversion.net, subject.module.training, inputs))
    except JitnetError:  # so the network refuses this size by itself
        return False
    try:
        with Quiet(), torch.no_grad():
            expected = subject(*inputs)
    except Exception:  # whatever the module raises for a size that it does not take
        return False
    pairs = zip(results, expected, strict=False)
    tolerance = _TINY_BATCH_TOLERANCE if subject.module.training else _TOLERANCE
    are_close = all(_is_close(as_array(a.flatten()), as_array(b.flatten()), 1e-3, tolerance) for a, b in pairs)
    return len(results) != len(expected) or not are_close


def _in_each_mode(conversion: "Conversion", net: Network, subject: Subject, inputs: Sequence[Tensor]) -> list[str]:
    found: list[str] = []
    for enter in conversion.modes:
        enter()
        found += _differences(conversion, net, subject, inputs)
    return found


def check(conversion: "Conversion", subject: Subject, inputs: Sequence[Tensor], probes: Iterable[Probe]) -> None:
    """It uses up both: the conversion must be quiet, and the module's statistics and type may change."""
    with torch.random.fork_rng([]), torch.enable_grad():
        for probe, enter in itertools.product(probes, conversion.modes):
            enter()
            if _differs_at(conversion, subject, probe.inputs):
                odd_size = probe.size
                break
        else:
            odd_size = None
        found = _in_each_mode(conversion, conversion.net, subject, inputs)
        if found:  # rounding can put a value on the other side of a kink, and a small batch's statistics magnify it
            # Winograd's method moves an exact zero, as on a black background, off ReLU's kink even in float64.
            with winograd.suspended(), contextlib.suppress(RuntimeError):  # a module with a type of its own
                for tensor in conversion.tensors.values():
                    tensor.grad, tensor.data = None, tensor.data.double()
                doubled = [each.double() if each.is_floating_point() else each for each in inputs]
                found = _in_each_mode(conversion, conversion.net.astype("float64"), subject.double(), doubled)
    if found:
        listed = ", ".join(found[:4]) + (" and more" if len(found) > 4 else "")
        raise ConversionError(
            f"The converted network differs from the module in {listed}. "
            "A backward pass or a hook of its own is the usual cause."
        )
    if odd_size:
        raise ConversionError(
            f"{type(subject.module).__name__}.forward does something else for {odd_size}, and a network has one graph "
            "for all sizes. A branch on a size, a slice that crops and squeeze() without an axis are the usual causes. "
            "If the cause is a length, give it as a number."
        )
