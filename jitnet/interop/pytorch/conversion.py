"""A module as a network, for one way of laying out its inputs."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from jitnet import ops
from jitnet.core.checks import Shape
from jitnet.core.errors import ConversionError, JitnetError
from jitnet.interop.pytorch import layers, noise, recurrent, segments, windows  # noqa: F401  (they register handlers)
from jitnet.interop.pytorch.arithmetic import mapped
from jitnet.interop.pytorch.checking import Probe, check
from jitnet.interop.pytorch.reading import Reading, Subject
from jitnet.interop.pytorch.translation import Translation
from jitnet.interop.pytorch.values import Value, arranged, cells_moved, single, whole
from jitnet.interop.pytorch.weights import Weights, as_array
from jitnet.ir.nodes import Input, in_order
from jitnet.ir.sizes import is_known
from jitnet.networks.assembly import as_dtype
from jitnet.networks.graph import Graph
from jitnet.networks.internals import internals_of


class Layout(NamedTuple):
    """Of an input."""

    shape: Shape  # of one sample, in the network
    order: tuple[int, ...]  # the network's axis for each of the tensor's

    @classmethod
    def plain(cls, shape: Shape) -> "Layout":
        return cls(shape, tuple(range(len(shape) + 1)))

    @classmethod
    def channels_first(cls, shape: Shape) -> "Layout":
        return cls(shape, (0, len(shape), *range(1, len(shape))) if shape else (0,))

    @classmethod
    def time_first(cls, shape: Shape) -> "Layout":
        return cls(shape, (1, 0, *range(2, len(shape) + 1)) if shape else (0,))

    @property
    def free_axes(self) -> list[int]:
        return [self.order.index(own) for own in ([0, 1] if self.shape[:1] == (None,) else [0])]

    def value(self) -> Value:
        rank = len(self.order)
        return whole(Input(self.shape or 1), self.order, self.order.index(rank - 1) if rank > 1 else None)


class Conversion:
    """The network, and how its inputs, outputs and parameters go with the module's.

    Args:
        readings: That in training, and that in evaluation if it is another.
        modes: Functions that put the module into each mode to be checked, training last.
    """

    def __init__(
        self, subject: Subject, layouts: Sequence[Layout], readings: Sequence[Reading],
        modes: Sequence[Callable[[], Any]], options: dict[str, Any], *, is_quiet: bool = False,
    ) -> None:  # fmt: skip
        self.layouts, self.modes = layouts, modes
        self._again = functools.partial(Conversion, subject, layouts, readings, modes, options, is_quiet=True)
        contested: set[Tensor] = set()
        is_double = as_dtype(options.get("dtype", "float32")) == np.float64
        while True:
            known, t = len(contested), Translation(Weights(subject.module, contested), is_quiet, is_double=is_double)
            inputs = [layout.value() for layout in layouts]
            self.results = self._translated(t, readings, inputs)
            if len(contested) == known:
                break
        if not self.results:
            raise ConversionError(f"{type(subject.module).__name__}.forward returns no tensor.")
        nodes = [x.node for x in self.results]
        self.used_inputs = [place for place, x in enumerate(inputs) if x.node in set(in_order(nodes))]
        try:
            self.net = Graph([inputs[place].node for place in self.used_inputs], nodes, **options)
        except JitnetError as error:
            raise ConversionError(f"Cannot convert {type(subject.module).__name__}: {error}") from None
        own = internals_of(self.net).parameters
        self.tensors = {key: tensor for key, tensor in t.weights.by_key.items() if key in own}
        self.net.load_state_dict({key: as_array(tensor) for key, tensor in self.tensors.items()}, channels_last=True)
        self.freeze(
            key
            for key, x in self.tensors.items()
            if key in t.weights.frozen or (own[key].learned and not x.requires_grad)
        )

    def _translated(self, t: Translation, readings: Sequence[Reading], inputs: Sequence[Value]) -> list[Value]:
        results = t.run(readings[0], inputs)
        for reading in readings[1:]:
            t.in_training = False
            others = t.run(reading, inputs)
            if [x.dims for x in others] != [x.dims for x in results]:
                raise ConversionError("Its outputs have other shapes in training than in evaluation.")
            results = [mapped(t, ops.if_training, *pair) for pair in zip(results, others, strict=True)]
        return [_for_users(t.sizes.with_batch(x)) for x in results]

    def freeze(self, keys: Iterable[str]) -> None:
        internals = internals_of(self.net)
        internals.store.set_frozen([internals.parameters[key] for key in keys], True)

    @property
    def looks_across_batch(self) -> bool:
        return bool(internals_of(self.net).timeline.across_batch)

    @property
    def cells_moved(self) -> int:
        return cells_moved(internals_of(self.net).timeline.nodes)

    def check(self, subject: Subject, inputs: Sequence[Tensor], probes: Iterable[Probe]) -> None:
        """On a twin without noise. What gets no gradient in PyTorch is then frozen, so that it does not decay."""
        check(self._again(), subject, inputs, probes)
        self.freeze(key for key, each in self.tensors.items() if each.requires_grad and each.grad is None)
        del self._again  # which keeps the module's copy

    def arrays_of(self, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        """The network's inputs, from the module's."""
        pairs = zip(inputs, self.layouts, strict=True)
        arrays = [x.detach().numpy().transpose(np.argsort(layout.order)) for x, layout in pairs]
        return [each if each.ndim > 1 else each[:, None] for each in arrays]

    def tensors_of(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The module's outputs, from the network's."""
        tensors = []
        for output, x in zip(outputs, self.results, strict=True):
            order = sum(x.axes, ())
            sizes = [math.prod(output.shape[own] for own in group) for group in x.axes]
            others = [own for own in range(output.ndim) if own not in order]
            tensors.append(output.permute(*others, *order)[(0,) * len(others)].reshape(sizes))
        return tensors


def _in_order(x: Value, order: Sequence[int | None]) -> Value:
    return Value(arranged(x.node, order), tuple(tuple(map(order.index, group)) for group in x.axes))


def _for_users(x: Value) -> Value:
    """With the batch first and any channels last."""
    axes = list(range(x.rank))
    for axis in axes:
        x = single(x, axis)[0] if len(x.axes[axis]) > 1 and is_known(x.dims[axis]) else x
    if x.channels == 1 and x.rank > 2 and x.axes[0] == (0,):
        axes.append(axes.pop(1))
    order: list[Any] = [0, *(own for axis in axes for own in x.axes[axis] or [None] if own != 0)]
    return _in_order(x, [0, None] if len(order) == 1 else order)


def best_of(attempts: Sequence[Callable[[], Conversion]]) -> Conversion:
    """Which layout a module wants shows only in what it does with its inputs. The first attempt wins a tie."""
    done, failures = [], []
    for attempt in attempts:
        try:
            done.append(attempt())
        except ConversionError as error:
            failures.append(error)
        if done and not (done[-1].cells_moved or done[-1].looks_across_batch):
            break
    if not done:
        raise failures[0]
    return min(done, key=lambda each: (each.looks_across_batch, each.cells_moved))


def may_take_time_first(module: nn.Module) -> bool:
    return any(getattr(each, "batch_first", True) is False for each in module.modules())
