"""What all optimizers share: the rate, penalties, clipping and accumulation."""

import functools
import inspect
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError, DivergenceError, StateError
from jitnet.core.options import CheckedOptions, options_of, overrides
from jitnet.core.registry import Registry, suggest
from jitnet.engine.mirrors import on_host
from jitnet.engine.operands import HERE
from jitnet.engine.plan import Plan
from jitnet.engine.plan_cache import PlanCache
from jitnet.kernels import updates
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, require_network
from jitnet.training.optim.schedules import Constant, Fit, RateLike, as_schedule
from jitnet.training.optim.state import Group, State
from jitnet.training.optim.update import Update

OPTIMIZERS: Registry["Optimizer"] = Registry("optimizer")
WORK_PER_PARAMETER = 16


class Optimizer(CheckedOptions, ABC):
    """Turns gradients into changes of the weights. It belongs to the first network that it steps.

    Args:
        lr: A number, a schedule, or a function of the step.
        weight_decay: The L2 penalty: this times the weight is added to the gradient.
        l1: The L1 penalty: this times the weight's sign is added to the gradient.
        decoupled_decay: Each step first shrinks the weights by lr times this.
        decay_biases: False leaves biases and norm parameters out of those three.
        clip_norm: Scale the whole gradient down to this norm if it is longer. It comes before the penalties.
        clip_value: Then hold each of its values within plus and minus this.
        accumulate: Update once in this many batches, with their mean gradient.
        ema: Keep an average of the weights, for `averaged`, in which each update counts this times the next.
        per_layer: Maps layer names to another optimizer, or to another rate for this one.
    """

    _checks: ClassVar = {
        **dict.fromkeys(("weight_decay", "l1", "decoupled_decay"), checks.not_negative),
        **dict.fromkeys(("clip_norm", "clip_value"), checks.optional(checks.positive)),
        "decay_biases": checks.flag,
        "accumulate": checks.integer,
        "ema": checks.optional(functools.partial(checks.number, minimum=0, below=1)),
    }

    def __init__(
        self,
        lr: RateLike,
        *,
        weight_decay: float = 0.0,
        l1: float = 0.0,
        decoupled_decay: float = 0.0,
        decay_biases: bool = True,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
        ema: float | None = None,
        per_layer: Mapping[str | int, Any] | None = None,
        **unknown: Any,
    ) -> None:
        for key in unknown:
            known = [*_named_arguments(type(self)), *_named_arguments(Optimizer)]
            raise ArgumentTypeError(f"{type(self).__name__} has no option {key!r}. {suggest(key, set(known))}")
        self.lr = lr
        self.weight_decay, self.l1, self.decoupled_decay = weight_decay, l1, decoupled_decay
        self.decay_biases, self.accumulate, self.ema = decay_biases, accumulate, ema
        self.clip_norm, self.clip_value = clip_norm, clip_value
        if not isinstance(per_layer, Mapping | None):
            raise ArgumentTypeError(f"per_layer must map layer names to optimizers or rates, got {per_layer!r}.")
        self._per_layer = {name: _optimizer_or_rate(given) for name, given in (per_layer or {}).items()}
        self._net: Network | None = None
        self._programs: PlanCache[_UpdatePlan] = PlanCache(1)
        self._fit: Fit | None = None
        self._state: State = State()

    @property
    def lr(self) -> Any:
        return self._schedule.lr if type(self._schedule) is Constant else self._schedule

    @lr.setter
    def lr(self, given: RateLike) -> None:
        self._schedule = as_schedule(given)

    @property
    def per_layer(self) -> Mapping[str | int, Any]:
        return types.MappingProxyType(self._per_layer)

    @abstractmethod
    def _rule(self) -> Callable[..., Any]:
        """The update formula (see `formulas.updates`)."""

    @abstractmethod
    def _coefficients(self, lr: Any, step: Any) -> tuple[Any, ...]:
        """The rule's last arguments for the update numbered `step`, from 1. Both may be arrays."""

    def _sparse_coefficients(self, lr: Any, step: Any) -> tuple[Any, ...]:
        return self._coefficients(lr, step)

    def _trace(self, plan: Plan, group: Group) -> None:
        """Add the calls that update a group."""
        self._apply_rule(plan, group, self._rule(), group.table.shape[1] - updates.COEFFICIENTS)

    def _traced_settings(self) -> Hashable:
        """Those that `_trace` builds into the plan."""
        return self._rule()

    def _apply_rule(self, plan: Plan, group: Group, rule: Callable[..., Any], coefficients: int) -> None:
        """To each weight, with a slot for each state."""
        count = len(inspect.signature(rule).parameters) - 2 - coefficients
        slots = (group.state.array(plan, f"slot{index}", group.values.size) for index in range(count))
        given = (group.segments, group.used, group.table, group.squares, group.gradients, (group.values, *slots))
        work = int(group.segments[:, 3].sum()) * WORK_PER_PARAMETER
        plan.defer(updates.update(rule, coefficients), int(group.segments[-1, 1]), HERE, *given, work=work)

    def _decay_rates(self) -> tuple[float, float]:
        """The coupled and the decoupled decay."""
        return self.weight_decay, self.decoupled_decay

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*options_of(self), *_named_arguments(Optimizer))}

    def reset(self) -> None:
        """Forget moments, accumulated gradients and the count of steps, and start the schedules again."""
        self._state = State()
        for schedule in self._schedules():
            schedule._reset()

    def averaged(self) -> Network:
        """An independent copy of the network, with the average that `ema` keeps of its parameters and statistics."""
        if self._net is None or not self._state.averaged:
            raise StateError("There is no average yet. Give the optimizer an ema, such as 0.999, and train.")
        twin = self._net.copy()
        internals_of(twin).flat.values[:] = on_host(self._state.per_weight["average"])
        internals_of(twin).store.note_new_weights()
        return twin

    def step(self, net: Network) -> None:
        """Update the network with the gradients that `backward` or `set_gradients` left."""
        self._attach(net)
        if not internals_of(net).store.has_gradients:
            raise StateError("The network has no gradients yet. Call net.backward or net.set_gradients first.")
        internals_of(net).require_whole_gradients()
        with self._programs.borrow(self._plan_key(), lambda: _UpdatePlan(self, net)) as plan:
            plan.run()

    def _require_own_step(self) -> None:
        """For callers that replay its update in a plan of theirs, and so never call `step`."""
        if overrides(self, Optimizer, "step"):
            raise ArgumentError(
                f"{type(self).__name__} replaces step, which training would not call. Use @jn.update_rule, a callback, "
                "or a loop of your own."
            )

    def _attach(self, net: Network) -> None:
        require_network(net)
        if self._net is None:
            for name in self.per_layer:
                net[name]
            self._net = net
            self.reset()  # a schedule may have served another optimizer
        elif self._net is not net:
            raise StateError(f"This {type(self).__name__} belongs to another network. Make one for each network.")

    def _plan_key(self) -> Hashable:
        assert self._net
        inner = [
            _require_inner(each)._traced_settings() for each in self._per_layer.values() if isinstance(each, Optimizer)
        ]
        parameters = internals_of(self._net).parameters
        return (
            internals_of(self._net).plans.key(),
            *(
                (key, steps)
                for key, steps in self._state.missed.items()
                if key in parameters and parameters[key].trainable
            ),
            self._state,
            self._traced_settings(),
            self.clip_norm is None,
            self.accumulate == 1,
            self.ema is None,
            *inner,
        )

    def _latest_rate(self) -> float:
        """That of the latest update; or, before the first of a `fit`, that of the first."""
        return self._schedule._rate(max(self._state.steps - 1, self._fit.first_step if self._fit else 0), self._fit)

    def _schedules(self) -> list[Any]:
        others = [each._schedule if isinstance(each, Optimizer) else each for each in self.per_layer.values()]
        return list(dict.fromkeys([self._schedule, *others]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lr={self.lr!r})"


class _UpdatePlan:
    """An update by itself, outside a trainer's step."""

    def __init__(self, optimizer: Optimizer, net: Network) -> None:
        plan = Plan(internals_of(net).store, 1, internals_of(net).flat.size * WORK_PER_PARAMETER, training=True)
        self._update = Update(plan, optimizer, net, steps=1)
        (self._program,) = plan.link()
        self.nbytes = plan.nbytes

    def run(self) -> None:
        self._update.prepare(1, None, flush=False)
        if not self._program.run(1):
            raise DivergenceError(
                "The gradient holds NaN or infinity, so no update was made. Check the inputs and the loss, or lower "
                "the learning rate."
            )
        self._update.finish(1)


def _named_arguments(cls: type) -> list[str]:
    return [name for name, each in inspect.signature(cls).parameters.items() if each.kind is not each.VAR_KEYWORD]


def _optimizer_or_rate(given: Any) -> Any:
    names_optimizer = isinstance(given, Mapping) and str(given.get("type")) in OPTIMIZERS
    if not (names_optimizer or isinstance(given, Optimizer | str)):
        return as_schedule(given)
    return _require_inner(as_optimizer(given))


def _require_inner(optimizer: Optimizer) -> Optimizer:
    optimizer._require_own_step()
    if optimizer.per_layer or optimizer.clip_norm or optimizer.accumulate > 1 or optimizer.ema:
        raise ArgumentError(
            "clip_norm, accumulate, ema and per_layer cover all layers: give them to the outer optimizer."
        )
    return optimizer


OptimizerLike = Optimizer | str | Mapping[str, Any]


def as_optimizer(given: OptimizerLike) -> Optimizer:
    return OPTIMIZERS.resolve(given, Optimizer)
