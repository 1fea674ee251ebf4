"""Runs a jitnet plan on PyTorch's tensors where they lie, as one function of autograd."""

import functools
import math
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitnet.compiler.borrowing import BorrowingPlan
from jitnet.core.errors import ConversionError
from jitnet.core.threads import get_threads, using_threads
from jitnet.engine.memory import mapped_zeros
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.engine.workspaces import WORKSPACES
from jitnet.interop.pytorch.backend.batching import Layout
from jitnet.ir.nodes import Node
from jitnet.products import winograd

_MOST_PLANS = 24
_SMALL_WORKSPACE = 1 << 18  # bytes, which the system's allocator has at hand


def has_saved_tensor_hooks() -> bool:
    """Such hooks may convert a workspace as if it held numbers, or make it again by a call that takes another path."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Slot(NamedTuple):
    """An input or a parameter of a plan."""

    argument: int  # its place among the arguments of the call
    layout: Layout
    is_written: bool = False  # as batch norm's statistics are


class Network:
    """A translated region or a recurrent layer, with a plan for each capacity and set of gradients.

    Args:
        slots: For the `inputs` of the graph, and then for its `parameters`.
        outputs: The layouts of the graph's `results`.
        dependencies: For each output, the slots that its gradient reaches.
    """

    def __init__(
        self, dtype: torch.dtype, slots: Sequence[Slot], inputs: Sequence[Node], parameters: Sequence[Parameter],
        results: Sequence[Node], outputs: Sequence[Layout], dependencies: Sequence[Collection[int]],
    ) -> None:  # fmt: skip
        self.dtype, self.slots, self.outputs, self.dependencies = dtype, slots, outputs, dependencies
        self.lock = threading.Lock()  # plans hold the addresses of one call, and share their packed weights
        self._inputs, self._parameters, self._results = inputs, parameters, results
        self._store = ParameterStore([], np.dtype(np.float32 if dtype == torch.float32 else np.float64))
        self._plans: dict[Any, BorrowingPlan] = {}
        for parameter in parameters:
            parameter.reserve(self._store.dtype)

    def plan(self, capacity: int, wanted: tuple[bool, ...]) -> BorrowingPlan:
        """`wanted` says which slots need a gradient. Hold the lock."""
        threads = min(get_threads(), torch.get_num_threads())
        key = capacity, wanted, threads, winograd.is_allowed()
        if key not in self._plans:
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            for parameter, is_wanted in zip(self._parameters, wanted[len(self._inputs) :], strict=True):
                if parameter.learned:
                    parameter.frozen = not is_wanted
            try:
                with using_threads(threads):
                    graph = (self._inputs, self._results, self._parameters, wanted[: len(self._inputs)])
                    training = any(wanted) or any(slot.is_written for slot in self.slots)
                    plan = BorrowingPlan(self._store, capacity, *graph, training=training)
            except Exception as error:  # nothing has run yet, so PyTorch can still take the call
                raise ConversionError(f"jitnet failed to plan it: {error!r}") from error
            self._plans[key] = plan
        return self._plans[key]

    def packed(self, arguments: Sequence[Any]) -> list[Tensor]:
        """A contiguous tensor for each slot. Most are the arguments themselves."""
        tensors = []
        for place, layout, _ in self.slots:
            x = arguments[place]
            if not isinstance(x, Tensor) or x.dtype != self.dtype:
                x = torch.as_tensor(x, dtype=self.dtype)
            tensors.append(layout.pack(x))
        return tensors


def _workspace(size: int, network: Network) -> Tensor:
    if size <= _SMALL_WORKSPACE:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(WORKSPACES.take(size, network))


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For the gradient of an output that was not used. Pages that are only read take no memory and stay in cache."""
    return _zero_pages(1 << math.prod(shape).bit_length(), dtype)


@functools.cache
def _zero_pages(size: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(mapped_zeros((size * dtype.itemsize,), np.uint8))


class Output(NamedTuple):
    """A result as PyTorch's own operations would give it."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


@dataclass
class SizedCall:
    """A network at one batch size.

    Args:
        in_pytorch: The same function of the arguments, which can be differentiated any number of times.
    """

    network: Network
    batch: int
    capacity: int
    outputs: Sequence[Output]
    in_pytorch: Callable[..., Sequence[Tensor]]
    _is_direct: list[bool] = field(init=False)  # whether the plan can write each output in its final place

    def __post_init__(self) -> None:
        self._is_direct = [
            dtype == self.network.dtype and layout.matches(shape, strides)
            for (shape, strides, dtype), layout in zip(self.outputs, self.network.outputs, strict=True)
        ]

    def __call__(self, on_second_derivatives: Callable[[], None], *arguments: Any) -> Sequence[Tensor]:
        """The first argument is called if a backward pass has to use `in_pytorch`."""
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments):
            return _InJitnet.apply((self, on_second_derivatives), *arguments)
        return self.forward(arguments, (False,) * len(self.network.slots))[0]

    def forward(
        self, arguments: Sequence[Any], wanted: tuple[bool, ...]
    ) -> tuple[list[Tensor], BorrowingPlan, Tensor, list[Tensor]]:
        """The outputs, the plan, its workspace, and the tensor in each of its slots."""
        network, results = self.network, []
        tensors = network.packed(arguments)
        with network.lock:
            plan = network.plan(self.capacity, wanted)
            for (shape, strides, dtype), layout, is_direct in zip(
                self.outputs, network.outputs, self._is_direct, strict=True
            ):
                results.append(y := torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
                # The user may change a result in place, so the backward pass gets a copy of its own if it needs one.
                is_handed_over = is_direct and len(tensors) not in plan.backward_slots
                tensors.append(y if is_handed_over else self._empty(layout))
            workspace = _workspace(plan.workspace_bytes, network)
            plan.forward(self.batch, workspace.data_ptr(), [x.data_ptr() for x in tensors])
        for y, array, layout in zip(results, tensors[len(network.slots) :], network.outputs, strict=True):
            if y is not array:
                y.copy_(layout.unpack(array, y.shape))
        return results, plan, workspace, tensors

    def _empty(self, layout: Layout) -> Tensor:
        return torch.empty(layout.stored_shape(self.batch), dtype=self.network.dtype, device="cpu")

    def backward(
        self, plan: BorrowingPlan, workspace: Tensor, kept: dict[int, Tensor], arguments: Sequence[Any],
        gradients: Sequence[Tensor | None],
    ) -> list[Tensor | None]:  # fmt: skip
        """The gradient of each argument. `kept` has the forward pass's tensors that the plan reads again, by slot."""
        network = self.network
        first = len(network.slots) + len(network.outputs)  # the slot of the first gradient
        results: dict[int, Tensor] = {}
        for index, (place, layout, _) in enumerate(network.slots):
            if first + index in plan.backward_slots:
                x = arguments[place]
                is_alike = layout.keeps_order and x.dtype == network.dtype and x.is_contiguous()
                results[index] = torch.empty_like(x) if is_alike else self._empty(layout)
        given = [
            layout.pack(dy) if dy is not None else _zeros(layout.stored_shape(self.batch), network.dtype)
            for dy, layout in zip(gradients, network.outputs, strict=True)
        ]
        addresses = [0] * (first + len(network.slots)) + [dy.data_ptr() for dy in given]
        for slot, x in kept.items():
            addresses[slot] = x.data_ptr()
        for index, dx in results.items():
            addresses[first + index] = dx.data_ptr()
        with network.lock:
            plan.backward(self.batch, workspace.data_ptr(), addresses)
        # What no given gradient reaches gets None, as in PyTorch, and so an optimizer leaves it alone.
        reached = set().union(*(own for own, dy in zip(network.dependencies, gradients, strict=True) if dy is not None))
        totals: list[Tensor | None] = [None] * len(arguments)
        for index, dx in results.items():
            place, layout, _ = network.slots[index]
            if index in reached:
                x, total = arguments[place], totals[place]
                if not (layout.keeps_order and dx.shape == x.shape):
                    dx = layout.unpack(dx, x.shape)
                    if dx.stride() != x.stride():  # users flatten gradients with `view`, so they must lie as x does
                        dx = torch.empty_like(x).copy_(dx)
                totals[place] = dx if total is None else total + dx
        return totals

    def without_side_effects(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with copies of those that the network writes to."""
        written = {slot.argument for slot in self.network.slots if slot.is_written}
        return [x.clone() if place in written else x for place, x in enumerate(arguments)]


class _InJitnet(torch.autograd.Function):
    """All that the backward pass reads is saved through autograd, which checks it for changes and frees it."""

    @staticmethod
    def forward(context: Any, how: tuple[SizedCall, Callable[[], None]], *arguments: Any) -> tuple[Tensor, ...]:
        (call, context.on_second_derivatives), needed = how, context.needs_input_grad
        wanted = tuple([needed[1 + slot.argument] for slot in call.network.slots])
        results, plan, workspace, tensors = call.forward(arguments, wanted)
        context.slots = [slot for slot in plan.backward_slots if slot < len(tensors)]
        # A detached tensor keeps the memory that this pass read, even if the parameter is given other data.
        context.save_for_backward(workspace, *[tensors[slot].detach() for slot in context.slots])
        context.call, context.plan, context.arguments = call, plan, arguments
        context.versions = [x._version if isinstance(x, Tensor) and not x.is_inference() else 0 for x in arguments]
        context.set_materialize_grads(False)
        if not all(plan.is_differentiable):
            context.mark_non_differentiable(
                *(y for y, has in zip(results, plan.is_differentiable, strict=True) if not has)
            )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        workspace, *saved = context.saved_tensors
        arguments, is_retained = context.arguments, torch._C._autograd._get_current_graph_task_keep_graph()
        if not is_retained:
            context.arguments = None
        if torch.is_grad_enabled() or not all(dy is None or torch._C._has_storage(dy) for dy in gradients):
            return None, *_backward_in_pytorch(context, arguments, gradients)
        kept = {slot: x.contiguous() for slot, x in zip(context.slots, saved, strict=True)}
        workspace = workspace.clone() if is_retained else workspace
        return None, *context.call.backward(context.plan, workspace, kept, arguments, gradients)


def _backward_in_pytorch(context: Any, arguments: Sequence[Any], gradients: Sequence[Tensor | None]) -> list[Any]:
    """For `create_graph=True`, and for gradients that `vmap` has batched. It repeats the forward pass."""
    call, creates_graph = context.call, torch.is_grad_enabled()
    written = {slot.argument for slot in call.network.slots if slot.is_written}
    for place, (x, version) in enumerate(zip(arguments, context.versions, strict=True)):
        if isinstance(x, Tensor) and place not in written and not x.is_inference() and x._version != version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation."
            )
    context.on_second_derivatives()
    needed = context.needs_input_grad[1:]
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through views, each gradient is a partial one even if one argument was computed from another.
        arguments = [x.view_as(x) if is_needed else x for x, is_needed in zip(arguments, needed, strict=True)]
        outputs = call.in_pytorch(*call.without_side_effects(arguments))
    pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if dy is not None and y.requires_grad]
    sources = [x for x, is_needed in zip(arguments, needed, strict=True) if is_needed]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs], sources, [dy for _, dy in pairs], create_graph=creates_graph, allow_unused=True
        )
    )
    return [next(found) if is_needed else None for is_needed in needed]
