"""A module's forward and backward passes in jitnet, inside PyTorch's autograd."""

import contextlib
import copy
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from jitnet.core import checks
from jitnet.core.errors import ConversionError, DeviceError, StateError
from jitnet.interop.pytorch.conversion import Conversion, Layout, best_of, may_take_time_first
from jitnet.interop.pytorch.reading import Subject, read
from jitnet.networks.internals import internals_of
from jitnet.networks.network import one_or_list
from jitnet.ops.nodes import in_order

_READ_BATCH, _CHECKED_BATCH = 3, 4
_MOST_KEPT = 8
_PLAIN = (bool, int, float, str, type(None))


class Forward:
    """Takes the place of a module's `forward`. It converts the module for each kind of call that it meets."""

    def __init__(self, module: nn.Module, own_forward: Any = None) -> None:
        self._module = module
        self._own_forward: Any = own_forward._own_forward if isinstance(own_forward, Forward) else own_forward
        self._runners: dict[Hashable, list[_Runner]] = {}
        self._made, self._may_open, self._lock = 0, True, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self._module, self._own_forward)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        leaves, structure = pytree.tree_flatten((positional, named))
        tensors, held = [each for each in leaves if torch.is_tensor(each)], dict[str, Tensor]()
        forms = tuple((each.dtype, each.ndim) if torch.is_tensor(each) else _as_key(each) for each in leaves)
        key = structure, forms, tuple(_settings(self._module, "", held))
        with self._lock:
            runners = self._runners[key] = self._runners.pop(key, [])
            if not (runner := next((each for each in runners if each.takes(tensors, held)), None)):
                runners.insert(0, runner := self._converted(leaves, structure, held, runners))
                del runners[_MOST_KEPT:]
                for old in list(self._runners)[:-_MOST_KEPT]:
                    del self._runners[old]
            return runner.run(tensors, held)

    def _converted(
        self, leaves: list[Any], structure: Any, held: dict[str, Tensor], earlier: Sequence["_Runner"]
    ) -> "_Runner":
        tensors = [each for each in leaves if torch.is_tensor(each)]
        if not any(each.ndim and len(each) for each in tensors):
            raise ConversionError("An accelerated module needs a tensor with a batch of samples among its arguments.")
        if others := {each.device.type for each in (*tensors, *held.values())} - {"cpu"}:
            raise DeviceError(f"jn.accelerate is for a module on the CPU, and this one has tensors on {others.pop()}.")
        self._made += 1
        if self._made == 2 * _MOST_KEPT:
            warnings.warn(
                f"{type(self._module).__name__} is converted again and again, which is slow, since its sizes, its "
                "attributes or its plain arguments keep changing. Pass a number that changes as a tensor.",
                stacklevel=2,
            )
        plain = copy.copy(self._module)
        del vars(plain)["forward"]
        vars(plain).update({"forward": self._own_forward} if self._own_forward else {})
        # These have run already, around this call.
        vars(plain).update({name: type(each)() for name, each in vars(plain).items() if "hooks" in name and each})
        make = functools.partial(_Runner, plain, leaves, structure, held)
        usual, with_masks_as_constants = _layouts(self._module, tensors)
        if earlier and self._may_open and (opened := _opened(usual, earlier[0].layouts)):
            with contextlib.suppress(ConversionError):
                return make([opened])
            self._may_open = False
        try:
            return make(usual)
        except ConversionError:
            for layouts in with_masks_as_constants:
                with contextlib.suppress(ConversionError):
                    return make([layouts])
            raise


def _as_key(value: Any) -> Hashable:
    if not isinstance(value, Hashable):
        raise ConversionError(f"An accelerated module takes tensors and plain values, got a {type(value).__name__}.")
    return type(value), value


def _settings(module: nn.Module, prefix: str, held: dict[str, Tensor]) -> list[Any]:
    """All that a conversion takes as fixed, but for the buffers. It also fills `held`, as that costs the same walk."""
    found = [type(module), *(each for each in vars(module).values() if type(each) in _PLAIN)]
    for tensors in (module._parameters, module._buffers):
        for name, tensor in tensors.items():
            if tensor is not None:
                held[prefix + name] = tensor
                found += tensor.requires_grad, tensor.dtype, tensor.shape
    for name, part in module._modules.items():
        found += _settings(part, f"{prefix}{name}.", held) if part is not None else ()
    return found


Layouts = list[Layout | None]  # None for a tensor that has no batch, and is taken as a constant


def _layouts(module: nn.Module, tensors: Sequence[Tensor]) -> tuple[list[Layouts], list[Layouts]]:
    """Those to choose from; and those for when a square mask happens to be as long as the batch."""
    first = next(each for each in tensors if each.ndim)

    def layouts(kind: Any, batch_axis: int = 0) -> Layouts:
        def of(x: Tensor) -> Layout | None:
            own = kind if x.ndim < 4 or batch_axis else Layout.channels_first
            order = (Layout.plain if x.ndim < 3 and not batch_axis else own)((1,) * (x.ndim - 1)).order
            if not x.ndim or x.shape[order.index(0)] != first.shape[batch_axis]:
                return None
            return Layout(tuple(x.shape[order.index(axis)] for axis in range(1, x.ndim)), order)

        return list(map(of, tensors))

    fixed = [layouts(Layout.plain), layouts(Layout.channels_first)]
    fixed += [layouts(Layout.time_first, 1)] if first.ndim > 1 and may_take_time_first(module) else []
    choices = [
        [layout, None] if layout and x is not first and x.shape == first.shape[:1] * 2 else [layout]
        for x, layout in zip(tensors, fixed[0], strict=True)
    ]
    return list(map(list, dict.fromkeys(map(tuple, fixed)))), list(map(list, itertools.product(*choices)))[1:]


def _opened(choices: Sequence[Layouts], before: Layouts) -> Layouts | None:
    """For any length, where a sequence has another than before: there will be more."""
    now = next((each for each in choices if [x and x.order for x in each] == [x and x.order for x in before]), before)
    opened = [
        new._replace(shape=checks.opened(new.shape[1:])) if new and old and new.shape[:1] != old.shape[:1] else new
        for new, old in zip(now, before, strict=True)
    ]
    return opened if opened != now else None


class _Runner:
    """One conversion, and the copies between its network and the module."""

    def __init__(
        self, module: nn.Module, leaves: list[Any], structure: Any, held: dict[str, Tensor], attempts: Sequence[Layouts]
    ) -> None:
        tensors, made = [each for each in leaves if torch.is_tensor(each)], {}

        def attempt(layouts: Layouts) -> Conversion:
            subject = Subject(module, functools.partial(_arguments, leaves, structure, layouts))
            own = [each for each in layouts if each]
            reading = read(subject, _resized(tensors, layouts, _READ_BATCH), [each.free_axes for each in own])
            is_double = any(each.dtype == torch.float64 for each in (*module.parameters(), *tensors[:1]))
            options = {"dtype": "float64" if is_double else "float32", "seed": torch.initial_seed() % 2**62}
            conversion = Conversion(subject, own, [reading], [lambda: None], options)
            made[conversion] = subject, layouts, [x.meta["val"] for x in reading.program.graph.output_node().args[0]]
            return conversion

        self._conversion = conversion = best_of([functools.partial(attempt, each) for each in attempts])
        subject, self.layouts, examples = made[conversion]
        if strange := [each for each in subject.notes.leaves if each is not Tensor and type(each) not in _PLAIN]:
            raise ConversionError(f"An accelerated module cannot return a {type(strange[0]).__name__}.")
        if any(x.requires_grad and not layout for x, layout in zip(tensors, self.layouts, strict=True)):
            raise ConversionError("An argument that needs a gradient must have the batch as its first axis.")
        conversion.check(subject, _resized(tensors, self.layouts, _CHECKED_BATCH))
        self._notes, self._kinds = (
            subject.notes,
            list(zip((x.dtype for x in examples), subject.notes.orders, strict=True)),
        )
        self._constants = [None if layout else x.clone() for x, layout in zip(tensors, self.layouts, strict=True)]
        self._note_weights(held, {name for name, _ in subject.module.named_buffers()})
        conversion.tensors = conversion.names = {}  # which are the copy's

    def _note_weights(self, held: dict[str, Tensor], buffers: set[str]) -> None:
        conversion, internals = self._conversion, internals_of(self._conversion.net)
        own = {
            conversion.names[x]: internals.parameters[key]
            for key, x in conversion.tensors.items()
            if x in conversion.names
        }
        self._values = {name: torch.from_numpy(each.outside_view(each.value)) for name, each in own.items()}
        self._gradients = {
            name: torch.from_numpy(each.outside_view(each.gradient)) for name, each in own.items() if each.trainable
        }
        norms = {
            each
            for node in internals.timeline.nodes
            if node.layer and node.layer._mixes_samples
            for each in node.layer._parameters.values()
        }
        statistics = {name for name, each in own.items() if each in norms and not each.learned}
        self._live = [name for name in statistics if not own[name].frozen]
        self._counters = [
            name for name in buffers if name.replace("num_batches_tracked", "running_mean") in set(self._live) - {name}
        ]
        # Other buffers may have been folded into constants.
        self._buffers = {
            name: (held[name], held[name]._version) for name in buffers - statistics if "num_batches" not in name
        }
        reached = [
            {each for node in in_order([y]) if node.layer for each in node.layer._parameters.values()}
            for y in internals.timeline.outputs
        ]
        self._outputs_of = {
            name: [place for place, each in enumerate(reached) if own[name] in each] for name in self._gradients
        }

    def takes(self, tensors: Sequence[Tensor], held: dict[str, Tensor]) -> bool:
        batches = set()
        for x, layout, constant in zip(tensors, self.layouts, self._constants, strict=True):
            if layout is None:
                if not torch.equal(x, constant):
                    return False
            elif any(
                own and layout.shape[own - 1] not in (None, size)
                for own, size in zip(layout.order, x.shape, strict=True)
            ):
                return False
            else:
                batches.add(x.shape[layout.order.index(0)])
        is_current = all(
            held[name] is tensor and tensor._version == version for name, (tensor, version) in self._buffers.items()
        )
        return is_current and len(batches) == 1

    def run(self, tensors: Sequence[Tensor], held: dict[str, Tensor]) -> Any:
        inputs = [x for x, layout in zip(tensors, self.layouts, strict=True) if layout]
        outputs = _Passes.apply(self, held, len(inputs), *inputs, *(held[name] for name in self._gradients))
        pairs = zip(self._conversion.tensors_of(outputs), self._kinds, strict=True)
        results = (
            x.permute(order).contiguous().movedim(list(range(x.ndim)), order).to(kind) for x, (kind, order) in pairs
        )
        return pytree.tree_unflatten(
            [next(results) if x is Tensor else x for x in self._notes.leaves], self._notes.structure
        )

    def forward(
        self, inputs: Sequence[Tensor], held: dict[str, Tensor], wanted: Sequence[bool], draw: int | None
    ) -> Any:
        """The outputs, what `backward` needs, and the state of the noise. With `draw`, it repeats an earlier pass."""
        internals = internals_of(self._conversion.net)
        for name, value in self._values.items():  # each time, since a write through `.data` leaves no trace
            value.copy_(held[name])
        internals.store.note_new_weights()
        arrays = one_or_list(self._conversion.arrays_of(inputs))
        checked = internals.check_inputs(arrays, finite=False)
        is_repeat, trip = draw is not None, None
        if draw is None:
            draw = int(torch.randint(2**62, ())) if self._conversion.has_noise else 0
        if not (any(wanted) or self._live or self._conversion.has_noise):
            results = zip(internals.plans.predict(checked, None), checked.output_spans, strict=True)
            return [spans.as_given(each) if spans else each for each, spans in results], trip, draw
        of_inputs = tuple(wanted[place] for place in self._conversion.used_inputs)
        trip = internals.plans.round_trip(checked, training=True, of_inputs=of_inputs)
        outputs = trip.plan.forward(checked, draw)
        for name in () if is_repeat else self._live:
            held[name].copy_(self._values[name])
        for name in () if is_repeat else self._counters:
            held[name].add_(1)
        return outputs, trip, draw

    def backward(self, trip: Any, count: int, slopes: Sequence[Tensor | None], shapes: Sequence[Any]) -> list[Any]:
        conversion = self._conversion
        arrays = [
            np.zeros(shape, conversion.net.dtype) if x is None else x.numpy()
            for x, shape in zip(slopes, shapes, strict=True)
        ]
        given = trip.plan.given.check_like_outputs(
            "a gradient", one_or_list(arrays), internals_of(conversion.net).output_shapes
        )
        results: list[Any] = [None] * count
        for place, dx in zip(conversion.used_inputs, trip.plan.backward(given), strict=True):
            order = conversion.layouts[place].order
            results[place] = dx if dx is None else torch.from_numpy(dx if len(order) > 1 else dx[:, 0]).permute(order)
        for name, gradient in self._gradients.items():
            is_reached = any(slopes[place] is not None for place in self._outputs_of[name])
            results.append(gradient.clone(memory_format=torch.contiguous_format) if is_reached else None)
        return results


def _arguments(leaves: Sequence[Any], structure: Any, layouts: Layouts, inputs: Sequence[Tensor]) -> Any:
    given, own = iter(inputs), iter(layouts)
    return pytree.tree_unflatten([next(given) if torch.is_tensor(x) and next(own) else x for x in leaves], structure)


def _resized(tensors: Sequence[Tensor], layouts: Layouts, batch: int) -> list[Tensor]:
    pairs = [(x.detach(), layout.order.index(0)) for x, layout in zip(tensors, layouts, strict=True) if layout]
    return [x.index_select(axis, torch.arange(batch) % x.shape[axis]) for x, axis in pairs]


class _Passes(torch.autograd.Function):
    """Each forward pass keeps a plan of its own until its backward pass, or until its outputs are dropped."""

    @staticmethod
    def forward(context: Any, runner: _Runner, held: dict[str, Tensor], count: int, *tensors: Tensor) -> Any:
        outputs, context.trip, draw = runner.forward(tensors[:count], held, context.needs_input_grad[3:], None)
        context.release = weakref.finalize(context, context.trip.give_back) if context.trip else None
        context.given = runner, held, count, draw, [each.shape for each in outputs]
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    def backward(context: Any, *slopes: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise StateError(
                "An accelerated module has no second derivatives. Use the plain one with create_graph=True."
            )
        (runner, held, count, draw, shapes), tensors = context.given, context.saved_tensors
        if not context.release.alive:  # the graph was retained, but a backward pass reuses the forward pass's memory
            _, context.trip, _ = runner.forward(tensors[:count], held, context.needs_input_grad[3:], draw)
            context.release = weakref.finalize(context, context.trip.give_back)
        try:
            return None, None, None, *runner.backward(context.trip, count, slopes, shapes)
        finally:
            context.trip = None
            context.release()
