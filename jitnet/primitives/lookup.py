"""An embedding's lookup of rows in a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.core.compile import formula
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import SAVED, Axis, FusedGradient, Gradients, Padding, Primitive, batch_axis, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import copies, elementwise, embedding
from jitnet.primitives.arrangement import with_ones, without
from jitnet.primitives.indices import Take
from jitnet.primitives.maps import StopGradient, equal, where
from jitnet.primitives.site import Site


@formula
def _unless_padding(index: float, padding: float) -> float:
    return -1.0 if index == padding else index


def lists_rows(plan: Plan, table: Parameter) -> bool:
    """Whether a sparse table's gradient comes from a single pass, which can list the rows that it uses."""
    is_single = plan.carry is None and plan.ranks.size == 1 and table not in plan.unlisted
    return is_single and plan.can_run(embedding.add_to_used_rows)


def note_unlisted(plan: Plan, table: Parameter) -> None:
    """Tell later plans that any row of a sparse table's gradient may be other than zero."""
    if plan.can_run(embedding.add_to_used_rows):
        plan.defer(copies.fill, 1, float(embedding.UNLISTED), plan.store.used_rows(table)[0, :1])


@dataclass(frozen=True)
class Lookup(Primitive):
    """Its operands are checked indices, a table of (rows, size), and for padded sequences the lengths.

    The row `padding_row` gets no gradient.
    """

    padding_row: int | None = None
    differentiable, exact = slice(1, 2), slice(0, None, 2)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *kept(dims[0])[1:], Axis(dims[1][1])]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        lengths = [padding.lengths(0)] if set(padding.time_axes(0)) == {1} else []
        return self(padding.finite(0), inputs[1], *lengths)

    def decompose(self, inputs: Sequence[Node]) -> Node:
        (indices, table), rank = inputs[:2], len(inputs[0].dims)
        spread = with_ones(indices, rank, rank + 1)
        rows = Take(rank)(with_ones(table, *range(rank)), spread)
        if self.padding_row is not None:
            rows = where(equal(spread, self.padding_row), StopGradient()(rows), rows)
        return without(rows, rank)

    def lower(self, at: Site) -> Any:
        at.outputs[SAVED] = at.lengths(2)
        return at.result_of(embedding.look_up, at.operands[0], at.weight(1).value)

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return LookupGradient(self).of(inputs[:2], y, dy, 2)[1:]

    def learning(self, plan: Plan, indices: Tensor) -> Tensor:
        """The indices, with -1 for those whose row gets no gradient."""
        if self.padding_row is None:
            return indices
        result = plan.tensor(indices.shape)
        plan.each(elementwise.activate(_unless_padding), indices, result, (float(self.padding_row),))
        return result


@dataclass(frozen=True)
class LookupGradient(FusedGradient):
    lookup: Lookup

    def lower(self, at: Site) -> None:
        plan, (indices, _, dy, lengths), table = at.plan, at.operands, at.total("1", at.shapes[1])
        indices = self.lookup.learning(plan, indices)
        if table.is_sparse and lists_rows(plan, table):
            used, steps = plan.store.used_rows(table), indices.shape[0] if indices.shape else 1
            if plan.is_first(table):
                plan.defer(embedding.clear_used_rows, 1, used, table.gradient)
            plan.defer(embedding.add_to_used_rows, 1, indices, lengths, steps, dy, used, table.gradient)
            return
        if table.is_sparse:
            note_unlisted(plan, table)
        is_small = table.size < plan.share * dy.size // 4
        if is_small or table in plan.shared or not plan.can_run(embedding.table_gradient_rows):
            plan.each(embedding.add_table_gradient, indices, dy, plan.gradient_sums(table))
        else:
            plan.defer(embedding.table_gradient_rows, table.shape[0], HERE, indices, dy, table.gradient)
