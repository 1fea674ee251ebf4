"""The optimizers, with PyTorch's formulas, argument names and defaults. `Optimizer` lists the options they share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from jitnet.core import checks
from jitnet.core.compile import formula
from jitnet.core.errors import ArgumentError, ArgumentTypeError
from jitnet.core.formula_classes import formula_class, formula_options
from jitnet.formulas import updates
from jitnet.training.optim.base import OPTIMIZERS, Optimizer
from jitnet.training.optim.schedules import RateLike

Rule = Callable[..., Any]
Coefficients = tuple[Any, ...]


def decay_rate(name: str, value: float) -> float:
    return checks.number(name, value, minimum=0, below=1)


def _pair(name: str, values: Any, check: Callable[[str, float], float]) -> tuple[float, float]:
    if not isinstance(values, list | tuple) or len(values) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of numbers, got {values!r}.")
    return check(f"{name}[0]", values[0]), check(f"{name}[1]", values[1])


def _betas(name: str, values: Any) -> tuple[float, float]:
    return _pair(name, values, decay_rate)


def _etas(name: str, values: Any) -> tuple[float, float]:
    shrink, grow = _pair(name, values, checks.not_negative)
    if not 0 < shrink < 1 < grow:
        raise ArgumentError("Rprop needs 0 < etas[0] < 1 < etas[1].")
    return shrink, grow


def _step_sizes(name: str, values: Any) -> tuple[float, float]:
    least, most = _pair(name, values, checks.not_negative)
    if not 0 < least <= most:
        raise ArgumentError("Rprop needs 0 < step_sizes[0] ≤ step_sizes[1].")
    return least, most


@OPTIMIZERS.register("sgd")
class SGD(Optimizer):
    """v = momentum × v + (1 − dampening) g, and w −= lr × v; with `nesterov`, w −= lr × (g + momentum × v)."""

    _checks: ClassVar = {"momentum": decay_rate, "nesterov": checks.flag, "dampening": checks.fraction}

    def __init__(
        self,
        lr: RateLike = 1e-3,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        dampening: float = 0.0,
        **shared: Any,
    ) -> None:
        super().__init__(lr, **shared)
        self.momentum = momentum
        self.nesterov = nesterov
        self.dampening = dampening
        if nesterov and (not momentum or dampening):
            raise ArgumentError("nesterov=True needs a momentum above 0 and no dampening.")

    def _rule(self) -> Rule:
        return updates.momentum if self.momentum else updates.sgd

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        if not self.momentum:
            return (lr,)
        rates = (lr * self.momentum, lr) if self.nesterov else (lr, 0)
        return self.momentum, 1 - self.dampening * (step > 1), *rates


@OPTIMIZERS.register("adagrad")
class Adagrad(Optimizer):
    """s += g², and w −= lr × g / (√s + eps)."""

    _checks: ClassVar = dict.fromkeys(("lr_decay", "eps", "initial_accumulator_value"), checks.not_negative)

    def __init__(
        self,
        lr: RateLike = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **shared: Any,
    ) -> None:
        super().__init__(lr, **shared)
        self.lr_decay = lr_decay
        self.eps = eps
        self.initial_accumulator_value = initial_accumulator_value

    def _rule(self) -> Rule:
        return updates.adagrad

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        return lr / (1 + (step - 1) * self.lr_decay), self.initial_accumulator_value, self.eps


@OPTIMIZERS.register("adadelta")
class Adadelta(Optimizer):
    """w −= lr × g × √(d + eps) / √(s + eps), where s and d are running means of g² and of that move squared."""

    _checks: ClassVar = {"rho": decay_rate, "eps": checks.positive}

    def __init__(self, lr: RateLike = 1.0, *, rho: float = 0.9, eps: float = 1e-6, **shared: Any) -> None:
        super().__init__(lr, **shared)
        self.rho = rho
        self.eps = eps

    def _rule(self) -> Rule:
        return updates.adadelta

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        return lr, 1 - self.rho, self.eps


@OPTIMIZERS.register("rmsprop")
class RMSprop(Optimizer):
    """w −= lr × g / (√s + eps), where s is a running mean of g², less the squared mean of g if `centered`."""

    _checks: ClassVar = {
        "alpha": decay_rate,
        "eps": checks.not_negative,
        "momentum": decay_rate,
        "centered": checks.flag,
    }

    def __init__(
        self,
        lr: RateLike = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(lr, **shared)
        self.alpha = alpha
        self.eps = eps
        self.momentum = momentum
        self.centered = centered

    def _rule(self) -> Rule:
        return updates.rmsprop_in_full if self.momentum or self.centered else updates.rmsprop

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        extra = ((1 - self.alpha) * self.centered, self.momentum) if self.momentum or self.centered else ()
        return lr, 1 - self.alpha, self.eps, *extra


class TwoMoments(Optimizer):
    _checks: ClassVar = {"betas": _betas, "eps": checks.not_negative}

    def __init__(self, lr: RateLike, betas: Sequence[float], eps: float, **shared: Any) -> None:
        super().__init__(lr, **shared)
        self.betas = betas
        self.eps = eps

    def _corrected(self, lr: Any, step: Any, eps: float) -> Coefficients:
        """Those of Adam's rule."""
        beta1, beta2 = self.betas
        root = (1 - beta2**step) ** 0.5
        return 1 - beta1, 1 - beta2, lr * root / (1 - beta1**step), eps * root


@OPTIMIZERS.register("adam")
class Adam(TwoMoments):
    """w −= lr × m / (√v + eps), where m and v are running means of g and g², corrected for starting at zero."""

    _checks: ClassVar = {"amsgrad": checks.flag}

    def __init__(
        self,
        lr: RateLike = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        amsgrad: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(lr, betas, eps, **shared)
        self.amsgrad = amsgrad

    def _rule(self) -> Rule:
        return updates.amsgrad if self.amsgrad else updates.adam

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        return self._corrected(lr, step, self.eps)

    def _sparse_coefficients(self, lr: Any, step: Any) -> Coefficients:
        """PyTorch's SparseAdam adds eps before it corrects v."""
        return *self._coefficients(lr, step)[:-1], self.eps


@OPTIMIZERS.register("adamw")
class AdamW(Adam):
    """Adam whose `weight_decay` is decoupled, as `decoupled_decay` is for the others. Its default is 0.01."""

    def __init__(
        self,
        lr: RateLike = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        amsgrad: bool = False,
        **shared: Any,
    ) -> None:
        if shared.get("weight_decay") and shared.get("decoupled_decay"):
            raise ArgumentError("For AdamW, weight_decay and decoupled_decay are the same thing. Give one.")
        shared.setdefault("weight_decay", 0.0 if "decoupled_decay" in shared else 0.01)
        super().__init__(lr, betas, eps=eps, amsgrad=amsgrad, **shared)

    def _decay_rates(self) -> tuple[float, float]:
        return 0.0, self.weight_decay + self.decoupled_decay


@OPTIMIZERS.register("adamax")
class Adamax(TwoMoments):
    """Adam with a decaying maximum of |g| in place of √v."""

    def __init__(
        self, lr: RateLike = 2e-3, betas: Sequence[float] = (0.9, 0.999), *, eps: float = 1e-8, **shared: Any
    ) -> None:
        super().__init__(lr, betas, eps, **shared)

    def _rule(self) -> Rule:
        return updates.adamax

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        return 1 - self.betas[0], self.betas[1], lr / (1 - self.betas[0] ** step), self.eps


@OPTIMIZERS.register("nadam")
class NAdam(TwoMoments):
    """Adam with Nesterov momentum, which warms up as beta1 × (1 − 0.96 ^ (step × momentum_decay) / 2)."""

    _checks: ClassVar = {"momentum_decay": checks.not_negative}

    def __init__(
        self,
        lr: RateLike = 2e-3,
        betas: Sequence[float] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        momentum_decay: float = 4e-3,
        **shared: Any,
    ) -> None:
        super().__init__(lr, betas, eps, **shared)
        self.momentum_decay = momentum_decay
        self._products: Any = np.ones(1)  # of the momenta up to each step, for as long as that is not negligible
        self._products_for = self.betas[0], self.momentum_decay

    def _momentum(self, step: Any) -> Any:
        return self.betas[0] * (1 - 0.5 * 0.96 ** (step * self.momentum_decay))

    def _rule(self) -> Rule:
        return updates.nadam

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        if self._products_for != (options := (self.betas[0], self.momentum_decay)):
            self._products, self._products_for = np.ones(1), options
        while self._products[-1] > 1e-18 and len(self._products) <= np.max(step):
            self._products = np.cumprod(np.r_[1, self._momentum(np.arange(1, 2 * len(self._products)))])
        product = self._products.take(step, mode="clip")
        now = self._momentum(step)
        following = self._momentum(step + 1)
        root = (1 - self.betas[1] ** step) ** 0.5
        rates = lr * root * following / (1 - product * following), lr * root * (1 - now) / (1 - product)
        return 1 - self.betas[0], 1 - self.betas[1], *rates, self.eps * root


@OPTIMIZERS.register("rprop")
class Rprop(Optimizer):
    """Each weight has its own step, first lr, which grows while its gradient keeps its sign. For full batches."""

    _checks: ClassVar = {"etas": _etas, "step_sizes": _step_sizes}

    def __init__(
        self,
        lr: RateLike = 1e-2,
        *,
        etas: Sequence[float] = (0.5, 1.2),
        step_sizes: Sequence[float] = (1e-6, 50.0),
        **shared: Any,
    ) -> None:
        super().__init__(lr, **shared)
        self.etas = etas
        self.step_sizes = step_sizes

    def _rule(self) -> Rule:
        return updates.rprop

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        return lr, *self.etas, *self.step_sizes


class _FormulaOptimizer(Optimizer):
    _function: ClassVar[Rule]
    _takes_step: ClassVar[bool]
    _default_lr: ClassVar[Any]
    _option_names: ClassVar[list[str]]

    def __init__(self, lr: RateLike | None = None, **named: Any) -> None:
        own = {name: named.pop(name) for name in self._option_names if name in named}
        super().__init__(self._default_lr if lr is None else lr, **named)
        vars(self).update(formula_options(type(self), (), own))

    def _rule(self) -> Rule:
        return type(self)._function

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        options = (getattr(self, name) for name in self._option_names)
        return (lr, step, *options) if self._takes_step else (lr, *options)


def update_rule(function: Rule) -> type[Optimizer]:
    """Turn a scalar function `f(w, g, *state, lr, [step,] *options)` into an optimizer class, registered by its name.

    It returns the new weight, followed by the new state if it has any. State starts at zero and `step` at one.
    """
    declared = inspect.signature(function).parameters
    names = list(declared)
    if "lr" not in names[2:]:
        raise ArgumentTypeError(f"{function.__name__} must take (w, g, *state, lr, *options), but takes {names}.")
    rest = names[names.index("lr") + 1 :]
    takes_step = rest[:1] == ["step"]
    options = [declared[name] for name in rest[takes_step:]]
    lr = inspect.Parameter("lr", inspect.Parameter.KEYWORD_ONLY, default=None)
    shared = inspect.Parameter("shared", inspect.Parameter.VAR_KEYWORD)
    cls = formula_class(
        _FormulaOptimizer,
        function,
        [*options, lr, shared],
        _function=formula(function),
        _checks=dict.fromkeys(rest[takes_step:], checks.number),
        _takes_step=takes_step,
        _default_lr=1e-3 if declared["lr"].default is inspect.Parameter.empty else declared["lr"].default,
        _option_names=rest[takes_step:],
    )
    return OPTIMIZERS.register(function.__name__)(cls)
