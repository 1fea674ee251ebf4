"""Learning from a stream, one step at a time."""

import copy
import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from jitnet.compiler.lowering import storage_of
from jitnet.core import checks
from jitnet.core.errors import ArgumentError, DivergenceError, FileFormatError, StateError
from jitnet.core.registry import as_saved
from jitnet.data import arrays
from jitnet.data.single import require_moderate
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.mirrors import on_host
from jitnet.networks.inputs import check_type, check_values
from jitnet.networks.internals import internals_of
from jitnet.networks.loading import damage_explained, rebuild
from jitnet.networks.network import Network, one_or_list, require_network
from jitnet.storage.archive import read_archive, write_archive
from jitnet.storage.files import PathLike
from jitnet.training.custom_statistics import custom_statistics, undo_for
from jitnet.training.losses.base import LOSSES, LossLike
from jitnet.training.objective import Objective, refuse_overrides
from jitnet.training.optim import saving
from jitnet.training.optim.base import OptimizerLike, as_optimizer
from jitnet.training.optim.schedules import ReduceOnPlateau
from jitnet.training.rtrl import needs as rtrl_needs
from jitnet.training.steps.carrying import windowing_for
from jitnet.training.steps.divergence import divergence
from jitnet.training.steps.online import OnlinePlan, Step, StepTargets, online_graph

_FIRST_ROOM = 64
_OPTIONS = ("algorithm", "truncate", "delay", "update_every")


class _Seen(NamedTuple):
    inputs: Step
    state: np.ndarray  # that the stream had before them


class OnlineLearner:
    """Predicts each step of a stream, and learns from its targets as they come.

    An input is one step of a sequence or, for a network without recurrent layers, one sample. It has no batch axis.
    A bad sample raises and leaves the learner as it was.

    Args:
        algorithm: "rtrl", which is exact, or "bptt", which goes back `truncate` steps from each target.
        delay: A target belongs to the input of this many steps ago. Those that come before any such input are ignored.
        update_every: Update once in this many targets, with their mean gradient; or only at `end_sequence`, with
            "sequence".
    """

    def __init__(
        self,
        net: Network,
        loss: LossLike | Sequence[LossLike] = "mse",
        optimizer: OptimizerLike = "adam",
        algorithm: str = "rtrl",
        delay: int = 0,
        *,
        truncate: int | None = None,
        update_every: int | str = 1,
        loss_weights: Sequence[float] | None = None,
    ) -> None:
        self._net = require_network(net)
        self._objective = Objective(net, loss, loss_weights, [])
        self._windowing = windowing_for(net, self._objective, algorithm, truncate)
        self._stream = net.stream()
        if internals_of(net).timeline.has_sequences:
            if not self._windowing:
                raise ArgumentError('algorithm="bptt" needs truncate=k here: how many steps to go back from a target.')
            rtrl_needs.require_independent_steps(internals_of(net).timeline, "Learning online")
        self._links = online_graph(net, self._objective, bool(self._windowing))[0].links
        self._delay = checks.integer("delay", delay, 0)
        if update_every == "sequence":
            self._period: float = math.inf
        else:
            self._period = update_every = checks.integer('update_every, unless it is "sequence",', update_every)
        self._options = dict(
            zip(_OPTIONS, (algorithm, truncate and int(truncate), self._delay, update_every), strict=True)
        )
        self._optimizer = as_optimizer(optimizer)
        if self._optimizer.accumulate > 1:
            raise ArgumentError("Give the learner update_every, instead of giving its optimizer accumulate.")
        for schedule in self._optimizer._schedules():
            if isinstance(schedule, ReduceOnPlateau):
                raise ArgumentError("ReduceOnPlateau watches epochs, and a stream has none.")
            schedule._rate(0, None)  # which raises if it needs to know the length of a run
        self._optimizer._attach(net)
        refuse_overrides(net, self._optimizer)
        self._statistics = custom_statistics(net)
        self._is_rtrl = bool(self._windowing and self._windowing.is_rtrl)
        self._window = int(truncate or 1)
        # Then the pass that learns from an input also gives its prediction.
        self._predicts_as_it_learns = not (
            self._delay
            or self._window > 1
            or self._objective.absorbs_final
            or self._objective.has_functions
            or internals_of(net).timeline.differs_in_training
        )
        self._history: deque[_Seen] = deque(maxlen=self._delay + self._window)
        self._awaits_target = False  # and, with RTRL, is not yet in the sensitivities
        self._gathered = None if self._period == 1 else aligned_zeros(internals_of(net).flat.size, net.dtype)
        self._gathered_targets = 0
        self._room = min(self._window, _FIRST_ROOM)  # steps in the plan's window, which grows as it is needed
        self._plan: OnlinePlan | None = None
        self._plan_key: Hashable = None
        self._carried: dict[str, np.ndarray] = {}  # for the next plan to take over
        self.steps = 0  # inputs taken
        self.last_loss = math.nan

    @property
    def net(self) -> Network:
        return self._net

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    def step(self, x: Any, y: Any = None) -> Any:
        """Take one input, and perhaps a target. Returns the prediction for x that was made before learning from y."""
        return one_or_list(self._step(self._stream._check(x), None if y is None else self._check_targets(y)))

    def learn(self, y: Any) -> float:
        """Give the latest step its target afterwards. Returns the loss, or NaN if `delay` reaches before the start."""
        targets = self._check_targets(y)
        if self._history and len(self._history) <= self._delay:
            return math.nan
        if not self._awaits_target:
            raise StateError(
                "learn gives the latest step its target, but that has one already, or there is none. Call step(x) "
                "first."
            )
        self._learn(self._window_of([*self._history]), targets)
        return self.last_loss

    def run(self, xs: Any, ys: Any = None) -> Any:
        """`step` for each row of xs and ys, after checking them all. A target that is all NaN means none.

        Returns the predictions. The sequence goes on afterwards.
        """
        net, stream, inputs = self._net, self._stream, []
        members = arrays.one_for_each("xs", xs, len(stream._input_shapes), "inputs")
        for (name, member), shape, limit in zip(
            members, stream._input_shapes, internals_of(net).index_limits, strict=True
        ):
            array = arrays.as_numbers(name, member)
            inputs.append(
                (name, arrays.as_batch(name, array[:, None] if (array.ndim, shape) == (1, (1,)) else array, shape))
            )
            check_values(*inputs[-1], limit, net.dtype)
        for (name, array), dtype in zip(inputs, stream._input_dtypes, strict=True):
            check_type(name, array, dtype)
        count, dtypes = len(inputs[0][1]), [storage_of(each, net.dtype) for each in stream._input_dtypes]
        targets = [] if ys is None else self._check_all_targets(ys)
        arrays.require_same_length([*inputs, *(("ys", has) for _, has in targets)])
        results = [np.empty((count, *shape), net.dtype) for shape in stream._output_shapes]
        for index in range(count):
            has_any = any(has[index] for _, has in targets)
            own = [values[index] if has[index] else None for values, has in targets] if has_any else None
            for result, output in zip(
                results,
                self._step([np.array(x[index], dtype) for (_, x), dtype in zip(inputs, dtypes, strict=True)], own),
                strict=True,
            ):
                result[index] = output
        return one_or_list(results)

    def reset(self) -> None:
        """Begin a new sequence: clear the state and the sensitivities. Weights and gathered gradients stay."""
        self._stream.reset()
        self._history.clear()
        self._awaits_target, self._carried = False, {}
        if self._plan:
            self._plan.forget()

    def end_sequence(self) -> None:
        """Update with the gradients gathered since the last update, if there are any, and then `reset`."""
        if self._gathered_targets:
            plan = self._prepare_update(self._gathered_targets)
            if not plan.apply.run(1):
                raise self._explosion()
            self._finish_update(plan)
        self.reset()

    def _check_targets(self, y: Any) -> StepTargets:
        shapes, dtype = self._stream._output_shapes, self._net.dtype
        if len(shapes) == 1:
            return [self._objective.losses[0]._check_one("y", y, shapes[0], dtype)]
        members = zip(arrays.one_for_each("y", y, len(shapes), "outputs"), self._objective.losses, shapes, strict=True)
        targets = [
            None if member is None else loss._check_one(name, member, shape, dtype)
            for (name, member), loss, shape in members
        ]
        if all(each is None for each in targets):
            raise ArgumentError("y has None for every output. For no target at all, leave it out.")
        return targets

    def _check_all_targets(self, ys: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each output, the targets and which steps have one."""
        shapes, checked = self._stream._output_shapes, []
        for (name, given), loss, shape in zip(
            arrays.one_for_each("ys", ys, len(shapes), "outputs"), self._objective.losses, shapes, strict=True
        ):
            values = np.atleast_1d(arrays.as_numbers(name, given))
            has_target = ~np.isnan(values).all(tuple(range(1, values.ndim)))
            if has_target.any():
                values = loss._prepare(name, values, has_target, shape, self._net.dtype).values
                require_moderate(name, values, self._net.dtype)
            checked.append((values, has_target))
        return checked

    def _step(self, inputs: Step, targets: StepTargets | None) -> list[np.ndarray]:
        stream, history = self._stream, self._history
        is_shortcut = self._predicts_as_it_learns and targets is not None
        if not is_shortcut:
            outputs, state = stream._look_ahead(inputs)
        if self._awaits_target and self._is_rtrl:
            self._current_plan().take([history[-1 - self._delay].inputs], None)
            self._awaits_target = False
        is_due, seen = len(history) >= self._delay, _Seen(inputs, stream._state)
        if is_due and targets is not None:
            plan = self._learn([seen] if is_shortcut else self._window_of([*history, seen]), targets)
            if is_shortcut:
                outputs = list(map(np.ndarray.copy, plan.outputs))
                state = plan.carry.after.copy()
        history.append(seen)
        stream._state, self._awaits_target = state, is_due and targets is None
        self.steps += 1
        return outputs

    def _window_of(self, history: list[_Seen]) -> list[_Seen]:
        """The steps that lead up to the one that a target now belongs to."""
        return history[: len(history) - self._delay][-self._window :]

    def _learn(self, window: list[_Seen], targets: StepTargets) -> OnlinePlan:
        if len(window) > self._room:
            self._room, self._plan_key = min(self._window, 2 * len(window)), None
        count = self._gathered_targets + 1
        applies = count >= self._period
        plan = self._prepare_update(count) if applies else self._current_plan()
        if not self._is_rtrl:
            plan.carry.before[:] = window[0].state
        undo = undo_for(self._statistics) if self._statistics else None
        loss = plan.take([seen.inputs for seen in window], targets, applies)
        if not math.isfinite(loss):
            if undo:
                undo()
            if plan.has_exploded():
                raise self._explosion()
            raise divergence(
                f"the loss or its gradient overflows after {self.steps} steps, so this target was not learned"
            )
        self.last_loss, self._gathered_targets, self._awaits_target = loss, count, False
        if applies:
            self._finish_update(plan)
        return plan

    def _explosion(self) -> DivergenceError:
        self.reset()
        if self._gathered is not None:
            on_host(self._gathered)[:], self._gathered_targets = 0, 0
        return DivergenceError(
            f"RTRL's sensitivities have overflowed after {self.steps} steps, as they do when a network turns chaotic. "
            "The weights are intact, and the learner has been reset. Use a GRU, LSTM or LRU, weight_decay, or a lower "
            "rate."
        )

    def _prepare_update(self, targets: int) -> OnlinePlan:
        plan = self._current_plan()
        assert plan.update
        if self._gathered is not None:
            plan.scale[0] = 1 / targets
        plan.update.prepare(1, None, flush=False)
        return plan

    def _finish_update(self, plan: OnlinePlan) -> None:
        assert plan.update
        plan.update.finish(1)
        self._gathered_targets = 0
        internals_of(self._net).note_gradients()

    def _current_plan(self) -> OnlinePlan:
        """A plan is replaced when layers are frozen or the optimizer or the thread count changes."""
        key = self._optimizer._plan_key()
        if self._plan is None or key != self._plan_key:
            carried = self._carried_arrays()
            self._gathered = (
                None if self._gathered is None else internals_of(self._net).store.device.adopt(self._gathered)
            )
            windowing = self._windowing and replace(self._windowing, steps=self._room)
            plan = OnlinePlan(self._net, self._objective, self._optimizer, windowing, self._gathered)
            if self._gathered is not None:
                views = saving.by_key("gathered", self._net, self._gathered).values()
                for view, (_, parameter) in zip(views, internals_of(self._net).parameters.items(), strict=True):
                    view *= parameter.trainable
            plan.take_over(carried)
            self._plan, self._plan_key, self._carried = plan, key, {}
            internals_of(self._net).links = self._links
        return self._plan

    def _carried_arrays(self) -> dict[str, np.ndarray]:
        return self._plan.carried() if self._plan else self._carried

    def __getstate__(self) -> dict[str, Any]:
        held = {"_carried": self._carried_arrays(), "_gathered": on_host(self._gathered)}
        return {**vars(self), "_plan": None, "_plan_key": None, **held}

    def __copy__(self) -> Self:
        """A shallow one would share the stream's state but not its sensitivities."""
        return copy.deepcopy(self)

    def save(self, path: PathLike) -> None:
        """Write everything to one file, from which `OnlineLearner.load` goes on exactly. `jitnet.load` opens it too."""
        net = self._net
        held, optimizer = saving.optimizer_state(self._optimizer, net)
        held |= self._carried_arrays() | {"@state": self._stream._state}
        held |= {} if self._gathered is None else saving.by_key("gathered", net, self._gathered)
        if self._history:
            held["@history/states"] = np.array([seen.state for seen in self._history])
            columns = zip(*(seen.inputs for seen in self._history), strict=True)
            held |= {f"@history/input{index}": np.array(column) for index, column in enumerate(columns)}
        contents = {
            "options": self._options | {"loss_weights": self._objective.loss_weights},
            "loss": [LOSSES.spec_of(loss, loss._options()) for loss in self._objective.losses],
            "optimizer": saving.optimizer_spec(self._optimizer, net),
            "counts": [self.steps, len(self._history), self._gathered_targets, self._awaits_target, self._room],
            "last_loss": None if math.isnan(self.last_loss) else self.last_loss,
        }
        write_archive(path, net.state_dict() | held, net._description() | {"learner": contents, "optimizer": optimizer})

    @classmethod
    def load(cls, path: PathLike, optimizer: OptimizerLike | None = None) -> Self:
        """The learner that `save` wrote. If its rate was a Python function, pass a new `optimizer` like the old."""
        held, contents = read_archive(path)
        net = rebuild(path, held, contents)
        if "learner" not in contents:
            raise FileFormatError(f"{path} holds a network but no learner. Use OnlineLearner(jn.load(path), ...).")
        given = None if optimizer is None else as_optimizer(optimizer)
        with damage_explained(path):
            own = contents["learner"]
            if optimizer is None and own["optimizer"] is None:
                raise FileFormatError("its optimizer holds Python code, which a file cannot. Pass one as optimizer=")
            with as_saved():
                learner = cls(net, own["loss"], given or own["optimizer"], **own["options"])
            saving.restore_optimizer(learner.optimizer, net, held, contents["optimizer"])
            learner._restore(held, own)
        return learner

    def _restore(self, held: dict[str, np.ndarray], contents: dict[str, Any]) -> None:
        stream = self._stream
        *counts, awaits_target, room = contents["counts"]
        self.steps, seen, self._gathered_targets = (checks.count("counts", each) for each in counts)
        self._awaits_target, self._room = bool(awaits_target), max(1, checks.count("counts", room, self._window))
        self.last_loss = math.nan if contents["last_loss"] is None else float(contents["last_loss"])
        stream._state = saving.stored(held, "@state", stream._state.shape)
        if self._gathered is not None:
            self._gathered = saving.as_flat("gathered", self._net, held)
        if seen:
            states = saving.stored(held, "@history/states", (seen, stream._state.size))
            inputs = [
                saving.stored(held, f"@history/input{i}", (seen, *shape))
                for i, shape in enumerate(stream._input_shapes)
            ]
            self._history.extend(
                _Seen(stream._check(one_or_list(step)), state) for state, *step in zip(states, *inputs, strict=True)
            )
        self._carried = {key: array for key, array in held.items() if key.startswith("@carried/")}
