"""Real-time recurrent learning, as an addition to the plan of one step.

With a state s of R values and P parameters θ, the sensitivities S = ds/dθ are (R, P) for each sample, and

    S[t] = (∂s[t]/∂s[t−1]) S[t−1] + ∂s[t]/∂θ
    dL[t]/dθ = ∂L[t]/∂θ + (∂L[t]/∂s[t−1]) S[t−1]

An ordinary backward pass through step t gives both partial derivatives of L; `jacobians` gives those of s.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitnet.compiler.compilation import Compilation
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.memory import round_up
from jitnet.engine.mirrors import on_host
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.ir.nodes import Node
from jitnet.kernels import sensitivities
from jitnet.kernels.sensitivities import RECENT_STEPS, Matrix, Panels
from jitnet.primitives.recurrence import carried_states
from jitnet.training.rtrl.jacobians import LayerStep, columns_of
from jitnet.training.rtrl.needs import WORK_PER_VALUE, Needs

# A name, a flat array, and the indices in it of some values in an order that does not depend on the processor
Held = tuple[str, np.ndarray, Any]


def _matrix(values: Tensor) -> Matrix:
    rows, depth = values.shape
    return Matrix(values, np.arange(rows) * depth, np.arange(depth))  # type: ignore[arg-type]


class _Use(NamedTuple):
    """The factor and the column of G for a parameter's first input, and how far on those of the next one lie."""

    factor: int
    column: int
    factor_step: int
    column_step: int


class _Dense:
    """The two factors that `kernels.sensitivities` describes."""

    def __init__(self, plan: Plan, needs: Needs, steps: Mapping[Node, LayerStep], clock: np.ndarray) -> None:
        self._plan, self._needs = plan, needs
        self._steps = {node: steps[node] for node in needs.tops}
        self._lanes = plan.float_tile.lanes
        width = plan.float_tile.panel_width
        self._slot, self._factor_count = 0, 1  # the first factor is always one
        self._factors: dict[Tensor, int] = {}
        self._jacobians: dict[tuple[Node, Node, int], tuple[Tensor, int]] = {}  # by layer and source, with their column
        self._uses: dict[Parameter, dict[Node, _Use]] = defaultdict(dict)
        columns: dict[tuple[Node, int], int] = {}
        for node, step in self._steps.items():
            own = [use._replace(jacobian=step.spread(use.jacobian)) for use in step.own if use.parameter in needs.dense]
            for source, uses in {node: own, **step.earlier}.items():
                for use in (use for use in uses if use.parameter.trainable):
                    # Parameters that add to the same sums share their columns.
                    site = (source, [each.jacobian for each in uses].index(use.jacobian))
                    if site not in columns:
                        columns[site] = self._slot
                        self._slot += round_up(use.jacobian.shape[-1], self._lanes)
                    self._jacobians[node, *site] = use.jacobian, columns[site]
                    if source not in self._uses[use.parameter]:
                        apart = (1, 0) if use.factor else (0, self._padded(use.parameter))
                        self._uses[use.parameter][source] = _Use(self._factor_of(use), columns[site], *apart)
        first, slot = round_up(needs.rows, width), round_up(self._slot, width)
        self._layout = Panels(clock, plan.float_tile.address(), np.arange(needs.rows + 1) * width, width, first, slot)
        padded = [each.size // columns_of(each) * self._padded(each) for each in needs.dense]
        *starts, end = itertools.accumulate(padded, initial=0)
        self._starts = dict(zip(needs.dense, starts, strict=True))
        self._recent = plan.tensor(((first + RECENT_STEPS * slot) // width, needs.rows, width))
        self._settled = plan.tensor((-(-end // width), needs.rows, width))
        self._recent_factors = plan.tensor((self._factor_count, RECENT_STEPS))
        self._arrays = [
            plan.expose(each, resident=True) for each in (self._recent, self._settled, self._recent_factors)
        ]

    def _padded(self, parameter: Parameter) -> int:
        return round_up(columns_of(parameter), self._lanes)

    def _factor_of(self, use: ParameterJacobian) -> int:
        if use.factor and use.factor not in self._factors:
            self._factors[use.factor], self._factor_count = self._factor_count, self._factor_count + use.factor.size
        return self._factors[use.factor] if use.factor else 0

    def clear(self) -> None:
        for array in self._arrays:
            on_host(array).fill(0)
        self._arrays[2][:, 0] = 1

    def advance(self, has_error: np.ndarray, gradients: np.ndarray, base: int) -> None:
        plan, layout, recent, tops, rows = self._plan, self._layout, self._recent, self._needs.tops, self._needs.rows
        plan.each(sensitivities.begin_step, HERE, layout, recent)
        for factor, start in self._factors.items():
            plan.each(sensitivities.put_factor, HERE, layout, factor, start, self._recent_factors)
        for (node, *_), (jacobian, column) in self._jacobians.items():
            corner = (tops[node], column, jacobian.shape[-1])
            plan.each(sensitivities.put_jacobian, HERE, self._steps[node].lengths, layout, jacobian, corner, recent)
        panels, passed = recent.shape[0], plan.zeros((recent.shape[0] * layout.width,))
        # These calls divide the panels alike, so within their one stage each shard follows only its own work.
        for node, step in self._steps.items():
            common, by_state = (panels, HERE, step.lengths, layout, tops[node]), step.by_state()
            given: Any = (
                _matrix(by_state),
                step.within_unit,
                step.first_gradient[1],
                plan.scratch(step.rows + 1, layout.width),
            )
            work = plan.capacity * by_state.size * passed.size // 2
            plan.defer(sensitivities.advance, *common, *given, recent, passed, work=work)
            for below, by_below in step.below.items():
                plan.defer(sensitivities.add_from_below, *common, _matrix(by_below), tops[below], recent, work=work)
        plan.run_deferred()
        by_settled = Matrix(recent, layout.row_starts[:-1].copy(), self._places(np.arange(rows))[0])  # type: ignore[arg-type]
        given = (
            *self._tables(base),
            passed,
            by_settled,
            self._recent_factors,
            plan.scratch(rows, layout.width),
            self._settled,
            gradients,
        )
        work = plan.capacity * self._needs.work
        plan.defer(sensitivities.settle, self._settled.shape[0], HERE, has_error, layout, *given, work=work)

    def _tables(self, base: int) -> tuple[np.ndarray, np.ndarray]:
        vectors = np.zeros((self._settled.shape[0] * self._layout.width // self._lanes, 4), np.int64)
        table = list[np.ndarray]()
        for parameter, start in self._starts.items():
            columns = columns_of(parameter)
            uses = np.array(list(self._uses[parameter].values()), np.int64).reshape(-1, len(_Use._fields))
            index, column = np.mgrid[: parameter.size // columns, : columns : self._lanes].reshape(2, -1)
            first = sum(map(len, table)) + np.arange(len(index)) * len(uses)
            offsets = parameter.offset - base + index * columns + column
            vectors[start // self._lanes :][: len(index)] = np.c_[offsets, columns - column, first, first + len(uses)]
            places = uses[:, :2] + index[:, None, None] * uses[:, 2:]
            table.append((places + np.c_[0 * column, self._layout.first + column][:, None]).reshape(-1, 2))
        return vectors.reshape(self._settled.shape[0], -1, 4), np.concatenate(table)

    def _places(self, columns: np.ndarray) -> np.ndarray:
        """Of these columns of a packed matrix, as (rows, *columns.shape)."""
        rows, (panel, offset) = self._needs.rows, np.divmod(columns, self._layout.width)
        return np.add.outer(self._layout.row_starts[:-1], panel * rows * self._layout.width + offset)

    def held(self, keys: Mapping[Parameter, str], numbers: Mapping[Node, int]) -> Iterator[Held]:
        layout = self._layout
        recent, settled, factors = (array[0].reshape(-1) for array in self._arrays)
        # Layer by layer, so that the names stay when freezing changes which layers are followed
        rows = {numbers[node]: self._needs.tops[node] + np.arange(step.rows) for node, step in self._steps.items()}
        for (number, own), (other, columns) in itertools.product(rows.items(), repeat=2):
            yield f"{number}/by_state{other}", recent, self._places(columns)[own]
        slots = layout.first + np.arange(RECENT_STEPS) * layout.slot
        for (number, own), (parameter, start) in itertools.product(rows.items(), self._starts.items()):
            columns, name = np.arange(columns_of(parameter)), f"{number}/{keys[parameter]}"
            inputs = np.arange(parameter.size // len(columns))
            cells = np.add.outer(start + inputs * round_up(len(columns), self._lanes), columns)
            yield f"{name}/settled", settled, self._places(cells)[own]
            for index, use in enumerate(self._uses[parameter].values()):
                is_factored = use.factor_step or len(inputs) == 1
                within = columns if is_factored else np.add.outer(inputs * use.column_step, columns)
                yield f"{name}/slopes{index}", recent, self._places(np.add.outer(slots + use.column, within))[own]
                own_factors = use.factor + inputs * use.factor_step
                yield (
                    f"{name}/factors{index}",
                    factors,
                    np.add.outer(own_factors * RECENT_STEPS, np.arange(RECENT_STEPS)),
                )


class Sensitivities:
    """Make it when the recurrent layers have been lowered, and call `advance` after the backward pass has been."""

    def __init__(self, compilation: Compilation) -> None:
        plan = self._plan = compilation.plan
        recurrent = carried_states(compilation.forward_nodes)
        self.has_error = plan.array(1, np.int64)  # whether the replay includes the backward pass
        self.clock = plan.array(1, np.int64)  # to be moved on by the steps of each replay
        self._numbers = {node: number for number, node in enumerate(recurrent)}
        needs = Needs(recurrent)
        self._steps = {node: LayerStep(compilation, node) for node in recurrent if node in compilation.needs_gradient}
        self._diagonal = {(node, each): plan.tensor((2 * each.size,)) for node, each in needs.diagonal}
        self._dense = _Dense(plan, needs, self._steps, self.clock) if needs.dense else None
        self.clear()

    def clear(self) -> None:
        self.clock[0] = 0
        for tensor in self._diagonal.values():
            on_host(self._plan.expose(tensor, resident=True)).fill(0)
        if self._dense:
            self._dense.clear()

    def advance(self, gradients: np.ndarray, base: int) -> None:
        """Add the calls, and leave the last ones deferred. `gradients` is like the flat ones from offset `base` on."""
        plan = self._plan
        if self._dense:
            self._dense.advance(self.has_error, gradients, base)
        for (node, parameter), s in self._diagonal.items():
            step = self._steps[node]
            gradient = gradients[parameter.offset - base :][: parameter.size]
            _, jacobian, factor = next(use for use in step.own if use.parameter is parameter)
            given = (tuple(step.first_gradient), step.within_unit, jacobian, factor or plan.tensor((0,)), s, gradient)
            inputs = factor.size if factor else 1
            work = plan.capacity * s.size * WORK_PER_VALUE
            plan.defer(sensitivities.advance_diagonal, inputs, HERE, step.lengths, self.has_error, *given, work=work)

    def held(self, keys: Mapping[Parameter, str]) -> Iterator[Held]:
        """All that is carried for the first sample. Files fix the names: "apart" is diagonal, "slopes" are G."""
        yield "clock", self.clock, np.arange(1)
        for (node, parameter), tensor in self._diagonal.items():
            yield f"{self._numbers[node]}/{keys[parameter]}/apart", self._plan.expose(tensor)[0], np.arange(tensor.size)
        if self._dense:
            yield from self._dense.held(keys, self._numbers)
