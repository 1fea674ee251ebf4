"""An optimizer's step as calls in a plan."""

import inspect
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.core.errors import StateError
from jitnet.engine.mirrors import on_host
from jitnet.engine.operands import HERE
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import updates
from jitnet.networks.network import Network
from jitnet.training.optim.schedules import Constant, Schedule

if TYPE_CHECKING:
    from jitnet.training.optim.base import Optimizer

WORK_PER_PARAMETER = 16


@dataclass(eq=False)
class State:
    """All that an optimizer remembers. Arrays are laid out like the network's flat weights."""

    steps: int = 0
    epochs: int = 0
    slots: list[np.ndarray] = field(default_factory=list)
    accumulated: np.ndarray | None = None
    pending_batches: int = 0
    pending_weight: float = 0.0
    # The steps that each parameter sat out while frozen, which its bias corrections must not count
    missed: dict[str, int] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"slots": list(map(on_host, self.slots)), "accumulated": on_host(self.accumulated)}


@dataclass
class _Group:
    """Parameters with one rule, one schedule and one count of steps."""

    optimizer: "Optimizer"
    schedule: Any  # None for the optimizer's own, which may be replaced between steps
    missed: int
    table: np.ndarray


class Update:
    """An optimizer's calls in one plan, and the tables of settings that they read."""

    def __init__(self, plan: Plan, optimizer: "Optimizer", net: Network, steps: int) -> None:
        self._optimizer, self._store, state = optimizer, net._store, optimizer._state
        self._state, self._progress = state, [(0, 0, 0.0)]
        named = {key: parameter for key, parameter in net._named_parameters() if parameter.learned}
        self._frozen = [key for key, parameter in named.items() if parameter.frozen]
        if len(self._frozen) == len(named):
            raise StateError("The network has nothing to train: it has no parameters, or all are frozen.")
        chosen = [(dict(net[name]._named_parameters()), choice) for name, choice in optimizer.per_layer.items()]
        chosen.sort(key=lambda pair: -len(pair[0]))  # a layer's own choice wins over that of the network around it
        choices = {parameter: choice for own, choice in chosen for parameter in own.values()}
        members: dict[tuple[Any, int], list[Parameter]] = {}
        for key, parameter in named.items():
            if parameter.trainable:
                members.setdefault((choices.get(parameter), state.missed.get(key, 0)), []).append(parameter)

        values, gradients = net._flat.values, net._flat.gradients
        base = net._flat.offset
        self._groups = []
        for choice, missed in members:
            owner, schedule = (optimizer, choice) if isinstance(choice, Schedule | None) else (choice, None)
            table = plan.array((steps, updates.COEFFICIENTS + len(owner._coefficients(1.0, 1))))
            self._groups.append(_Group(owner, schedule, missed, table))

        everything = _segments([parameter for group in members.values() for parameter in group], base)
        lines = int(everything[-1, 1])
        if optimizer.accumulate > 1:
            if state.accumulated is None:
                state.accumulated = plan.device.zeros(values.size, plan.dtype, resident=True)
            state.accumulated = plan.device.adopt(state.accumulated)
            plan.defer(updates.accumulate, lines, HERE, everything, self._groups[0].table, gradients, state.accumulated)
            gradients = state.accumulated
        squares = np.zeros((0, 1))
        state.slots = list(map(plan.device.adopt, state.slots))
        if optimizer.clip_norm is not None:
            running = plan.shard_sums((1,), np.float64)
            plan.defer(updates.add_squares, lines, HERE, everything, gradients, running)
            squares = running.rows
        plan.run_deferred()
        for group, parameters in zip(self._groups, members.values(), strict=True):
            rule = group.optimizer._rule()
            coefficients = group.table.shape[1] - updates.COEFFICIENTS
            slots = len(inspect.signature(rule).parameters) - 2 - coefficients
            while len(state.slots) < slots:
                state.slots.append(plan.device.zeros(values.size, plan.dtype, resident=True))
            segments = _segments(parameters, base)
            kernel = updates.update_kernel(rule, coefficients)
            arrays = (values, *state.slots[:slots])
            plan.defer(
                kernel,
                int(segments[-1, 1]),
                HERE,
                segments,
                group.table,
                squares,
                gradients,
                arrays,
                work=int(segments[:, 3].sum()) * WORK_PER_PARAMETER,
            )
        plan.run_deferred()

    def prepare(self, batches: int, weights: np.ndarray | None, *, flush: bool) -> None:
        """Fill the tables for the next batches. With `flush`, the last one updates even if too few have accumulated."""
        state, main = self._state, self._optimizer
        if main.accumulate == 1:
            self._progress = []
            counts: Any = range(state.steps, state.steps + batches)
            accumulation: Any = (1, 0, 1, 1)
        else:
            counts, accumulation = self._plan_accumulation(
                [1.0] * batches if weights is None else weights.tolist(), flush
            )
        for group in self._groups:
            owner = group.optimizer
            schedule = group.schedule or owner._schedule
            if batches == 1:
                lr = schedule._rate(counts[0], main._fit)
                step = counts[0] + 1 - group.missed
            else:
                lr = (
                    schedule.lr
                    if type(schedule) is Constant
                    else np.array([schedule._rate(n, main._fit) for n in counts])
                )
                step = np.array(counts) + (1 - group.missed)
            clipping = (main.clip_norm or math.inf, owner.clip_value or main.clip_value or math.inf)
            coupled, decoupled = owner._decay_rates()
            decay = (owner.l1, coupled, lr * decoupled, owner.decay_biases)
            columns = (*accumulation, *clipping, *decay, *owner._coefficients(lr, step))
            if batches == 1:
                group.table[0] = columns
            else:
                for index, column in enumerate(columns):
                    group.table[:batches, index] = column

    def _plan_accumulation(self, weights: list[float], flush: bool) -> tuple[list[int], Any]:
        state, rows = self._state, []
        self._progress = [(state.steps, state.pending_batches, state.pending_weight)]
        for index, weight in enumerate(weights):
            steps, pending, total = self._progress[-1]
            applies = pending + 1 >= self._optimizer.accumulate or (flush and index == len(weights) - 1)
            rows.append((applies, pending > 0, weight, 1 / (total + weight) if total + weight else 0.0))
            self._progress.append((steps + 1, 0, 0.0) if applies else (steps, pending + 1, total + weight))
        return [steps for steps, _, _ in self._progress[:-1]], rows[0] if len(rows) == 1 else np.array(rows).T

    def finish(self, batches: int) -> None:
        """Count the batches whose updates were made."""
        state, before = self._state, self._state.steps
        if self._progress:
            state.steps, state.pending_batches, state.pending_weight = self._progress[batches]
        else:
            state.steps += batches
        for key in self._frozen:
            state.missed[key] = state.missed.get(key, 0) + state.steps - before
        self._store.note_new_weights()


def _segments(parameters: list[Parameter], base: int) -> np.ndarray:
    ends = np.cumsum([-(-parameter.size // updates.LINE) for parameter in parameters])
    rows = zip([0, *ends[:-1]], ends, parameters, strict=True)
    return np.array([(first, last, p.offset - base, p.size, p.is_weight) for first, last, p in rows], np.int64)
