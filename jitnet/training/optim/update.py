"""An optimizer's step as calls in a plan."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitnet.core.errors import StateError
from jitnet.engine.operands import HERE
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, embedding, updates
from jitnet.networks.blending import add_blend
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.primitives.lookup import lists_rows
from jitnet.training.optim.schedules import Constant, Schedule
from jitnet.training.optim.state import Group, segments_of

if TYPE_CHECKING:
    from jitnet.training.optim.base import Optimizer


class _Settings(NamedTuple):
    """Of a group."""

    owner: "Optimizer"
    schedule: Schedule | None  # if not the owner's
    missed: int  # steps
    is_sparse: bool
    table: np.ndarray


class Update:
    """An optimizer's calls in one plan, and the tables of settings that they read.

    They halt the replay, with nothing changed, at a gradient that is not finite, unless the plan `has_checked` it.
    """

    def __init__(self, plan: Plan, optimizer: "Optimizer", net: Network, steps: int, has_checked: bool = False) -> None:
        self._optimizer, self._store, state = optimizer, internals_of(net).store, optimizer._state
        self._state, self._progress = state, [(0, 0, 0.0)]
        named = {key: parameter for key, parameter in internals_of(net).parameters.items() if parameter.learned}
        self._frozen = [key for key, parameter in named.items() if parameter.frozen]
        if len(self._frozen) == len(named):
            raise StateError("The network has nothing to train: it has no parameters, or all are frozen.")
        chosen = [(dict(net[name]._named_parameters()), choice) for name, choice in optimizer.per_layer.items()]
        chosen.sort(key=lambda pair: -len(pair[0]))  # a layer's own choice wins over that of the network around it
        choices = {parameter: choice for own, choice in chosen for parameter in own.values()}
        members: dict[tuple[Any, int, Parameter | None], dict[str, Parameter]] = {}
        for key, parameter in named.items():
            if parameter.trainable:
                table = parameter if parameter.is_sparse else None  # which is a group by itself
                members.setdefault((choices.get(parameter), state.missed.get(key, 0), table), {})[key] = parameter

        values, gradients = internals_of(net).flat.values, internals_of(net).flat.gradients
        base = internals_of(net).flat.offset
        self._groups: list[_Settings] = []
        for choice, missed, sparse in members:
            owner, schedule = (optimizer, choice) if isinstance(choice, Schedule | None) else (choice, None)
            settings = plan.array((steps, updates.COEFFICIENTS + len(owner._coefficients(1.0, 1))))
            self._groups.append(_Settings(owner, schedule, missed, sparse is not None, settings))

        trainable = [parameter for group in members.values() for parameter in group.values()]
        self.halted = plan.array(1, np.int64)  # the first step whose gradient was not finite, or else the step count
        no_rows = np.zeros((0, 1), np.int32)

        def halt_unless_finite(segments: np.ndarray, rows: np.ndarray) -> None:
            given = (segments, rows, gradients, self.halted, plan.counters)
            if not has_checked:
                plan.defer(updates.halt_unless_finite, int(segments[-1, 1]), HERE, *given)

        if optimizer.accumulate > 1:
            every, accumulated = segments_of(trainable, base), state.array(plan, "accumulated", values.size)
            halt_unless_finite(every, no_rows)
            plan.run_deferred()
            plan.across(
                updates.accumulate, int(every[-1, 1]), HERE, every, self._groups[0].table, gradients, accumulated
            )
            gradients = accumulated
        used = {
            each: self._list_rows(plan, each, gradients[each.offset - base :]) for each in trainable if each.is_sparse
        }
        plan.run_deferred()
        dense = [each for each in trainable if not each.is_sparse]
        parts = [
            (segments_of(part, base), used.get(part[0], no_rows))
            for part in filter(None, [dense, *([each] for each in used)])
        ]
        for segments, rows in parts if optimizer.accumulate == 1 else ():
            halt_unless_finite(segments, rows)
        squares = np.zeros((0, 1))
        if optimizer.clip_norm is not None:
            running = plan.shard_sums((1,), np.float64)
            for segments, rows in parts:
                plan.defer(updates.add_squares, int(segments[-1, 1]), HERE, segments, rows, gradients, running)
            squares = running.rows
        plan.run_deferred()
        for group, own in zip(self._groups, members.values(), strict=True):
            segments, rows = segments_of(list(own.values()), base), used.get(next(iter(own.values())), no_rows)
            group.owner._trace(plan, Group(own, segments, rows, group.table, values, gradients, squares, state))
        plan.run_deferred()
        if optimizer.ema is not None:
            self._shares = plan.array(steps)
            add_blend(plan, self._shares, values, state.array(plan, "average", values.size))
            plan.run_deferred()

    def _list_rows(self, plan: Plan, table: Parameter, gradient: np.ndarray) -> np.ndarray:
        """Where a gradient has been added up from several passes, the rows used are those that are not zero."""
        is_sum, used = self._optimizer.accumulate > 1 or not lists_rows(plan, table), self._store.used_rows(table)
        if is_sum:
            used = plan.array(used.shape, used.dtype, resident=True)
            plan.defer(copies.fill, 1, 0.0, used[0, :1])
        plan.defer(embedding.list_rows, 1, gradient[: table.size].reshape(table.shape), is_sum, used)
        return used

    def prepare(self, batches: int, weights: np.ndarray | None, *, flush: bool) -> None:
        """Fill the tables for the next batches. With `flush`, the last one updates even if too few have accumulated."""
        state, main = self._state, self._optimizer
        self.halted[0] = batches
        if main.accumulate == 1:
            self._progress = []
            counts: Any = range(state.steps, state.steps + batches)
            accumulation: Any = (1, 0, 1, 1)
        else:
            counts, accumulation = self._plan_accumulation(
                [1.0] * batches if weights is None else weights.tolist(), flush
            )
        for owner, own_schedule, missed, is_sparse, table in self._groups:
            schedule = own_schedule or owner._schedule
            if batches == 1:
                lr: Any = schedule._rate(counts[0], main._fit)
                step = counts[0] + 1 - missed
            else:
                lr = (
                    schedule.lr
                    if type(schedule) is Constant
                    else np.array([schedule._rate(n, main._fit) for n in counts])
                )
                step = np.array(counts) + (1 - missed)
            clipping = (main.clip_norm or math.inf, owner.clip_value or main.clip_value or math.inf)
            coupled, decoupled = owner._decay_rates()
            decay = (owner.l1, coupled, lr * decoupled, owner.decay_biases)
            columns = (
                *accumulation,
                *clipping,
                *decay,
                *(owner._sparse_coefficients if is_sparse else owner._coefficients)(lr, step),
            )
            if batches == 1:
                table[0] = columns
            else:
                for index, column in enumerate(columns):
                    table[:batches, index] = column
        if main.ema is not None:
            # Each update's weight in the average falls off from the latest, and the weights add up to one.
            count = np.array(counts) + (state.averaged + 1 - state.steps)
            self._shares[:batches] = (1 - main.ema) / (1 - main.ema**count) * accumulation[0]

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
        state.averaged += (state.steps - before) * (self._optimizer.ema is not None)
        for key in self._frozen:
            state.missed[key] = state.missed.get(key, 0) + state.steps - before
        self._store.note_new_weights()
