"""From element-wise nodes to the program of one generated kernel.

A sample's value is taken as a flat row. Slices and concatenations of it become offsets, so they copy nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.formulas import activations, arithmetic
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.primitive import Cast, by_rows, read_inputs
from jitnet.ir.sizes import known_size
from jitnet.kernels.generated import Apply, Argument, Generated, Instruction, Load, Store, Sweep
from jitnet.primitives.arrangement import Broadcast, Concatenate, Pad, Piece, Reshape, Slice, Unslice
from jitnet.primitives.maps import Activate, ActivationGradient, Map, StopGradient
from jitnet.primitives.sources import Constant, number_in

RENAMING = (Reshape, StopGradient, Cast)
VIEWS = (*RENAMING, Slice, Piece, Broadcast)
_CALLS_THE_SYSTEM = (arithmetic.power, arithmetic.floor, arithmetic.floor_divide, arithmetic.remainder)


def size_of(node: Node) -> int:
    return known_size(node.dims)


def _offsets(node: Node) -> list[int] | None:
    """For a node that moves values: where each operand's row begins in the result's. None if it lies in pieces."""
    op = node.op.part if isinstance(node.op, Unslice) else node.op
    if known_size(node.dims[: op.axis]) > 1 or getattr(op, "step", 1) != 1:
        return None
    inner, sizes = known_size(node.dims[op.axis + 1 :]), [x.dims[op.axis] for x in node.inputs]
    if isinstance(op, Concatenate):
        return [inner * sum(sizes[:place]) for place in range(len(sizes))]
    if isinstance(op, Pad):
        return [inner * op.before]
    whole, *others = sizes[isinstance(node.op, Unslice) :]
    first = op.span(whole)[0] if isinstance(op, Slice) else sum(others[:-1])
    return [inner * (first if isinstance(node.op, Unslice) else -first)]


def _moves(node: Node) -> bool:
    return isinstance(node.op, Slice | Piece | Unslice | Pad | Concatenate)


def can_generate(node: Node) -> bool:
    op, operands = node.op, read_inputs(node)
    if not op or by_rows(node) is None or any(x.dtype is DType.INT64 for x in (node, *operands)):
        return False
    if _moves(node):
        return _offsets(node) is not None
    if isinstance(op, Activate | ActivationGradient):  # a user's formula may be anything that Numba compiles
        return op.formula.function.__module__ == activations.__name__
    is_elementwise = isinstance(op, VIEWS) or (isinstance(op, Map) and op.function not in _CALLS_THE_SYSTEM)
    return is_elementwise and all(size_of(x) in (1, size_of(node)) for x in operands)


def _shifts(node: Node) -> list[tuple[Node, int]]:
    """The operands that run along the node's row, each with the place in that at which its own row begins."""
    if _moves(node):
        return list(zip(read_inputs(node), _offsets(node) or (), strict=True))
    return [(x, 0) for x in read_inputs(node) if size_of(x) == size_of(node)]


class Place(NamedTuple):
    """Memory that the kernel reads or writes. With a `step_width`, it is a sequence that has a value for each step."""

    operand: Any
    step_width: int = 0


class KernelWriter:
    """Collects a kernel's stores, and computes for each what it needs of the `members`.

    Args:
        members: The nodes that this kernel may compute.
        place_of: Gives the memory of any other node.
    """

    def __init__(self, members: Collection[Node], place_of: Callable[[Node], Place], dtype: np.dtype) -> None:
        self._members, self._place_of, self._dtype = members, place_of, dtype
        self._arguments: dict[Any, tuple[int, Place]] = {}
        self._instructions: dict[int, dict[Any, tuple[int, Instruction]]] = defaultdict(dict)  # by a sweep's width
        self._values: dict[tuple[Node, int, int, bool], int] = {}

    def write(self, stores: Sequence[tuple[Node, Place]], overwritten: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """Make the program. Returns those of the `overwritten` that it would read too late, and so writes to spares."""
        cuts, pieces = self._cuts([node for node, _ in stores]), []
        for node, place in stores:
            bounds = sorted({0, size_of(node), *cuts[node]})
            for start, width in zip(bounds, np.diff(bounds).tolist(), strict=False):
                pieces.append((place, start, width, self._value(node, start, width, False)))
        unsafe = [tensor for tensor in overwritten if not self._is_safe(tensor, pieces)]
        self._stores: dict[int, list[Store]] = defaultdict(list)
        for place, start, width, value in pieces:
            target = Place(overwritten[place.operand]) if place.operand in unsafe else place
            self._stores[width].append(Store(self._argument(target), start, value))
        return unsafe

    def call(self) -> tuple[Generated, list[Any]]:
        """The kernel, and its arguments after the clocks."""
        places = [place for _, place in self._arguments.values()]
        kinds = [Argument(not isinstance(operand, Tensor), step_width) for operand, step_width in places]
        sweeps = [
            Sweep(width, [instruction for _, instruction in self._instructions[width].values()], stores)
            for width, stores in self._stores.items()
        ]
        return Generated(self._dtype, kinds, sweeps), [place.operand for place in places]

    def _is_safe(self, tensor: Tensor, pieces: Sequence[tuple[Place, int, int, int]]) -> bool:
        """Whether each of its cells is read only by the very step of the sweep that writes it."""
        own = {(start, width) for place, start, width, _ in pieces if place.operand is tensor}
        argument = self._arguments.get((tensor.buffer, 0), (None,))[0]
        return all(
            (each.offset, 1 if each.is_scalar else width) in own and (width == 1 or not each.is_scalar)
            for width, instructions in self._instructions.items()
            for _, each in instructions.values()
            if isinstance(each, Load) and each.argument == argument
        )

    def _cuts(self, roots: Sequence[Node]) -> dict[Node, set[int]]:
        """Where each row is divided: at the ends of its parts, and of the slices that are taken of it.

        The gates that are cut from one row then share a sweep with that row, and are computed once.
        """
        nodes = in_order(roots, (), lambda node: read_inputs(node) if node in self._members else ())
        links = [(node, x, shift) for node in nodes if node in self._members for x, shift in _shifts(node)]
        cuts: dict[Node, set[int]] = defaultdict(set)

        def carry_over(source: Node, target: Node, shift: int) -> None:
            moved = (cut + shift for cut in (0, size_of(source), *cuts[source]))
            cuts[target].update([cut for cut in moved if 0 < cut < size_of(target)])

        for node, x, shift in reversed(links):
            if x in self._members:
                carry_over(node, x, -shift)
        for node, x, shift in links:
            carry_over(x, node, shift)
        return cuts

    def _argument(self, place: Place) -> int:
        key = place.operand.buffer if isinstance(place.operand, Tensor) else id(place.operand)
        return self._arguments.setdefault((key, place.step_width), (len(self._arguments), place))[0]

    def _add(self, width: int, instruction: Instruction) -> int:
        known = self._instructions[width]
        key = repr(instruction) if isinstance(instruction, float) else (type(instruction), instruction)
        return known.setdefault(key, (len(known), instruction))[0]

    def _value(self, node: Node, start: int, width: int, is_scalar: bool) -> int:
        """The instruction for `width` values of the node's row from `start` on; or for one value, repeated."""
        key = node, start, width, is_scalar
        if key not in self._values:
            self._values[key] = self._new_value(*key)
        return self._values[key]

    def _new_value(self, node: Node, start: int, width: int, is_scalar: bool) -> int:
        op = node.op
        if isinstance(op, Constant) and op.value.size == 1:
            with np.errstate(over="ignore"):
                return self._add(width, float(op.value.astype(self._dtype).item()))
        if node not in self._members:
            return self._add(width, Load(self._argument(self._place_of(node)), start, is_scalar))
        if _moves(node):
            parts = [(x, start - shift) for x, shift in _shifts(node) if 0 <= start - shift < size_of(x)]
            return self._value(*parts[0], width, is_scalar) if parts else self._add(width, 0.0)
        operands = [
            self._value(x, start, width, is_scalar) if size_of(x) == size_of(node) else self._value(x, 0, width, True)
            for x in read_inputs(node)
        ]
        if isinstance(op, VIEWS):
            return operands[0]
        if isinstance(op, Activate):
            return self._add(width, Apply(op.formula.function, tuple(operands), op.options))
        if isinstance(op, ActivationGradient):
            slope = self._add(width, Apply(op.formula.derivative, tuple(operands[:-1]), op.options))
            return self._add(width, Apply(arithmetic.chain, (operands[-1], slope)))
        zero = self._instructions[width].get("0.0", (None,))[0]
        if op.function is arithmetic.add and zero in operands:  # as where the gradients of slices are added up
            return operands[1 - operands.index(zero)]
        has_plain_factor = any(0 < abs(number_in(x) or 0) < math.inf for x in node.inputs)
        function = arithmetic.multiply if op.function is arithmetic.chain and has_plain_factor else op.function
        return self._add(width, Apply(function, tuple(operands)))
