"""The calls of a loop's step: one generated kernel for all the element-wise work between two other kernels.

The step is laid out in *slots*. A generated kernel takes an even one, and the ordinary calls take the odd ones.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jitnet.compiler.lowering import Lowering
from jitnet.compiler.sweeps import RENAMING, VIEWS, KernelWriter, Place, can_generate, size_of
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.primitive import read_inputs
from jitnet.kernels import copies, loops
from jitnet.kernels.generated import Generated

_LONGEST_CHAIN = 100  # of operations in one kernel, each of which waits for the one before


class Step:
    """Lowers nodes of a body.

    Args:
        sequences: The variables that are one step of a sequence, each with the whole.
        clocks: The position of each sample's step in those.
    """

    def __init__(self, lowering: Lowering, sequences: Mapping[Node, Tensor], clocks: Tensor) -> None:
        self._lowering, self._plan, self._sequences, self._clocks = lowering, lowering.plan, sequences, clocks
        self._generates = self._plan.can_run(Generated) and not self._plan.watch
        for x in sequences:
            lowering.bind(x, functools.partial(self._read, x))

    def _read(self, x: Node) -> Tensor:
        tensor = self._plan.tensor(x.shape, self._sequences[x].buffer.dtype)
        self._plan.each(loops.read_step, self._sequences[x], self._clocks, tensor)
        return tensor

    def tensor(self, node: Node) -> Tensor:
        self._lower([node], [], {}, {})
        return self._lowering.tensor(node)

    def finish(
        self, sums: Sequence[tuple[Node, Parameter]], stacks: Mapping[Node, Tensor], updates: Mapping[Tensor, Node]
    ) -> None:
        """Add to the sums over the batch, put values into their stacks, and last overwrite the states."""
        self._lower([], sums, stacks, updates)

    def _lower(
        self, wanted: Sequence[Node], sums: Sequence[tuple[Node, Parameter]], stacks: Mapping[Node, Tensor],
        updates: Mapping[Tensor, Node],
    ) -> None:  # fmt: skip
        lowering, plan = self._lowering, self._plan
        stacked, final = (list(filter(self._can_store, nodes)) for nodes in (stacks, updates.values()))
        wanted = [*wanted, *dict(sums), *(x for x in (*stacks, *updates.values()) if not self._can_store(x))]
        layout = _Layout(lowering, self._generates, self._sequences, wanted, stacked, final)
        for slot in range(layout.last):
            if slot % 2 == 0:
                self._generate(layout, slot, stacks, {})
                continue
            for node in layout.nodes_in[slot]:
                for parameter in (targets := [parameter for term, parameter in sums if term is node]):
                    lowering.begin_sums(node, parameter)
                if not targets:
                    lowering.compute(node)
        for node in (node for node in stacks if not self._can_store(node)):
            plan.each(loops.write_step, lowering.tensor(node), self._clocks, stacks[node])
        later = {state: lowering.tensor(new) for state, new in updates.items() if not self._can_store(new)}
        for state, new in later.items():
            if any(new.buffer is other.buffer for other in updates):  # which may be overwritten first
                later[state] = plan.copy(new)
        later |= self._generate(layout, layout.last, stacks, {x: new for x, new in updates.items() if x not in later})
        for state, new in later.items():
            plan.each(copies.copy, new, state)

    def _can_store(self, node: Node) -> bool:
        return self._generates and node.dtype is not DType.INT64

    def _place_of(self, node: Node) -> Place:
        if node in self._sequences and not self._lowering.has_value(node):
            return Place(self._sequences[node], size_of(node))
        return Place(self._lowering.operand(node))

    def _generate(
        self, layout: "_Layout", slot: int, stacks: Mapping[Node, Tensor], updates: Mapping[Tensor, Node]
    ) -> dict[Tensor, Tensor]:
        """Add a slot's kernel. Returns the states that it could not overwrite, each with its new value."""
        plan = self._plan
        kept = {node: plan.tensor(node.shape) for node in layout.nodes_in[slot] if node in layout.outlives_kernel}
        stores = [(node, Place(tensor)) for node, tensor in kept.items()]
        stores += [(node, Place(stacks[node], size_of(node))) for node in layout.stacked_in[slot]]
        stores += [(new, Place(state)) for state, new in updates.items()]
        if not stores:
            return {}
        members = {node for node in (*layout.nodes_in[slot], *layout.views) if node.op}
        writer = KernelWriter(
            {node for node in members if not self._lowering.has_value(node)}, self._place_of, plan.dtype
        )
        spares = {state: plan.tensor(state.shape) for state in updates}
        unsafe = writer.write(stores, spares)
        kernel, arguments = writer.call()
        plan.each(kernel, self._clocks, *arguments)
        for node, tensor in kept.items():
            self._lowering.set_value(node, tensor)
        return {state: spares[state] for state in unsafe}


class _Layout:
    """Ordinary calls come as early as they can, and element-wise nodes as late, so that few values are stored.

    Args:
        wanted: The nodes that must get a tensor or a call of their own.
        stacked: Those that any kernel may store, once they are known.
        final: Those that the last kernel stores.

    Attributes:
        views: The nodes that are only offsets, and so are a part of every kernel that reads them.
        outlives_kernel: The nodes of generated kernels that a later call reads.
    """

    def __init__(
        self, lowering: Lowering, generates: bool, sequences: Mapping[Node, Tensor], wanted: Sequence[Node],
        stacked: Sequence[Node], final: Sequence[Node],
    ) -> None:  # fmt: skip
        nodes = in_order([*wanted, *stacked, *final], (), lambda x: () if lowering.has_value(x) else read_inputs(x))
        nodes = [node for node in nodes if not lowering.has_value(node)]
        depths: dict[Node, int] = {}  # of the nodes that can be generated
        for node in nodes if generates else ():
            depth = 1 + max((depths.get(x, 0) for x in read_inputs(node)), default=0)
            if (can_generate(node) and depth < _LONGEST_CHAIN) or (node in sequences and node.dtype is not DType.INT64):
                depths[node] = depth
        ordinary = [node for node in nodes if node not in depths]
        # An ordinary call needs its operands in memory, though another name for the same memory will do.
        self.outlives_kernel: set[Node] = set()
        for x in (*wanted, *(x for node in ordinary for x in read_inputs(node))):
            while x in depths and isinstance(x.op, RENAMING):
                x = x.inputs[0]
            if x in depths:
                self.outlives_kernel.add(x)
        self.views = {
            x for x in depths if (x in sequences or isinstance(x.op, VIEWS)) and x not in self.outlives_kernel
        }
        self._slots: dict[Node, int] = {}
        for node in (node for node in nodes if node not in self.views):
            self._slots[node] = self._ready(node) + (self._ready(node) + (node not in depths)) % 2
        self.last = max(self._slots.values(), default=0)
        self.last += self.last % 2
        generated = [node for node in nodes if node in depths and node not in self.views]
        self._delay(generated, ordinary, [*wanted, *final])

        kernels = sorted({self.last, *(self._slots[node] for node in generated)})
        self.stacked_in: dict[int, list[Node]] = defaultdict(list)
        readers = [(self._slots[node], read_inputs(node)) for node in generated] + [(self.last, final)]
        for node in stacked:
            slot = min(each for each in kernels if each >= self._slots.get(self._viewed(node), 0))
            self.stacked_in[slot].append(node)
            readers.append((slot, [node]))
        for slot, read in readers:
            self.outlives_kernel.update(
                x for x in map(self._viewed, read) if x in depths and self._slots.get(x, slot) < slot
            )
        self.nodes_in: dict[int, list[Node]] = defaultdict(list)
        for node, slot in self._slots.items():
            self.nodes_in[slot].append(node)

    def _viewed(self, node: Node) -> Node:
        while node in self.views and node.op:
            node = node.inputs[0]
        return node

    def _ready(self, node: Node) -> int:
        """The slot of its latest operand."""
        return max((self._slots.get(self._viewed(x), 0) for x in read_inputs(node)), default=0)

    def _delay(self, generated: Sequence[Node], ordinary: Sequence[Node], at_end: Sequence[Node]) -> None:
        """Move each generated node to its first reader. One that is only stacked joins the first kernel that it can."""
        due = dict.fromkeys(map(self._viewed, at_end), self.last)

        def read_in(slot: int, node: Node) -> None:
            for x in map(self._viewed, read_inputs(node)):
                due[x] = min(due.get(x, slot), slot)

        for node in ordinary:
            read_in(self._slots[node] - 1, node)
        for node in reversed(generated):
            if node in due:
                self._slots[node] = due[node]
                read_in(due[node], node)
        kernels = sorted({self.last, *(due[node] for node in generated if node in due)})
        for node in generated:
            if node not in due:
                self._slots[node] = min(slot for slot in kernels if slot >= self._ready(node))
