"""Muon (Jordan et al., 2024), which treats each weight matrix as a whole."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError
from jitnet.engine.operands import HERE
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.formulas import updates as rules
from jitnet.kernels import orthogonal
from jitnet.products.matmul import in_bands
from jitnet.training.optim.base import OPTIMIZERS
from jitnet.training.optim.built_in import Coefficients, Rule, TwoMoments, decay_rate
from jitnet.training.optim.schedules import RateLike
from jitnet.training.optim.state import Group, segments_of

_ADAMS_COEFFICIENTS = 4
_WORTH_BARRIERS = 2_000_000  # multiply-adds in one product


def _work_of(matrix: Parameter) -> int:
    return matrix.size * min(matrix.shape)


def _three_numbers(name: str, values: Any) -> tuple[float, ...]:
    if not isinstance(values, list | tuple) or len(values) != 3:
        raise ArgumentTypeError(f"{name} must be three numbers, got {values!r}.")
    return tuple(checks.number(name, each) for each in values)


@OPTIMIZERS.register("muon")
class Muon(TwoMoments):
    """A matrix moves along its momentum, made nearly orthogonal. Others get AdamW, with `betas` and `adam_eps`.

    Args:
        adjust_lr_fn: For a matrix of (rows, columns), "original" multiplies the rate by √max(1, rows / columns), and
            "match_rms_adamw" by 0.2 √max(rows, columns), with which AdamW's rates carry over.
    """

    _checks: ClassVar = {
        "momentum": decay_rate,
        "nesterov": checks.flag,
        "ns_coefficients": _three_numbers,
        "ns_steps": lambda name, value: checks.count(name, checks.integer(name, value), 99),
        "adjust_lr_fn": lambda name, value: checks.choice(name, value or "original", ("original", "match_rms_adamw")),
        "adam_eps": checks.not_negative,
    }

    def __init__(
        self, lr: RateLike = 1e-3, momentum: float = 0.95, *, nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315), eps: float = 1e-7, ns_steps: int = 5,
        adjust_lr_fn: str | None = "original", betas: Sequence[float] = (0.9, 0.999), adam_eps: float = 1e-8,
        **shared: Any,
    ) -> None:  # fmt: skip
        if shared.get("weight_decay") and shared.get("decoupled_decay"):
            raise ArgumentError("For Muon, weight_decay and decoupled_decay are the same thing. Give one.")
        shared.setdefault("weight_decay", 0.0 if "decoupled_decay" in shared else 0.1)
        super().__init__(lr, betas, eps, **shared)
        self.momentum, self.nesterov, self.adam_eps = momentum, nesterov, adam_eps
        self.ns_coefficients, self.ns_steps, self.adjust_lr_fn = ns_coefficients, ns_steps, adjust_lr_fn

    def _decay_rates(self) -> tuple[float, float]:
        return 0.0, self.weight_decay + self.decoupled_decay

    def _rule(self) -> Rule:
        return rules.muon

    def _traced_settings(self) -> Hashable:
        return self.ns_coefficients, self.eps, self.ns_steps, self.adjust_lr_fn

    def _coefficients(self, lr: Any, step: Any) -> Coefficients:
        return *self._corrected(lr, step, self.adam_eps), 1 - self.momentum, (1 - self.momentum) * self.nesterov, lr

    def _trace(self, plan: Plan, group: Group) -> None:
        matrices = [each for each in group.parameters.values() if len(each.shape) == 2 and not each.is_sparse]
        others = [each for each in group.parameters.values() if each not in matrices]
        base = next(iter(group.parameters.values())).offset - group.segments[0, 2]
        if others:
            part = dataclasses.replace(group, segments=segments_of(others, base))
            self._apply_rule(plan, part, rules.adam, _ADAMS_COEFFICIENTS)
        if matrices:
            super()._trace(plan, dataclasses.replace(group, segments=segments_of(matrices, base)))
            plan.run_deferred()
        # A matrix goes to one thread, unless it alone would keep the others waiting. Such ones come first.
        total = sum(map(_work_of, matrices))
        for turn, matrix in enumerate(sorted(matrices, key=_work_of, reverse=True)):
            directions = group.state.array(plan, "slot1", group.values.size)
            threads = plan.threads_for(_work_of(matrix)) if 2 * plan.threads * _work_of(matrix) > total else 1
            own = directions[matrix.offset - base :][: matrix.size]
            self._descend(plan, matrix, own, group.table, turn, threads if _work_of(matrix) > _WORTH_BARRIERS else 1)

    def _descend(
        self, plan: Plan, weight: Parameter, direction: np.ndarray, table: np.ndarray, turn: int, threads: int
    ) -> None:
        """Several threads share each product, between barriers. A single one takes the matrix through all the calls."""
        call, shape = functools.partial(plan.defer, turn=turn), weight.value.shape
        side, is_wide = min(shape), shape[0] <= shape[1]
        x, square, identity = direction.reshape(1, -1), (side, side), np.eye(side, dtype=plan.dtype)
        spare, gram, factor, scale = (plan.array((1, n), resident=True) for n in (x.size, side**2, side**2, 1))

        def multiply(operands: tuple, shapes: tuple[Shape, Shape], swaps: tuple[bool, bool] = (False, False)) -> None:
            meet = plan.run_deferred if threads > 1 else lambda: None
            meet()
            for band, (kernel, given) in enumerate(bands := in_bands(plan, *shapes, swaps, threads)):
                work = side * max(map(math.prod, shapes)) // len(bands)
                call(kernel, 1, *given(*operands), multiply_adds=work, turn=turn + band)
            meet()

        for step in range(self.ns_steps):
            multiply((x, x, gram), (shape, shape), (not is_wide, is_wide))
            if step == 0:
                call(orthogonal.inverse_norm, 1, gram, side, self.eps, scale)
                call(orthogonal.rescale_gram, 1, scale, gram)
            multiply((gram, gram, factor), (square, square))
            first = scale if step == 0 else np.ones((1, 1), plan.dtype)
            call(orthogonal.polynomial, 1, gram, identity, self.ns_coefficients, first, factor)
            if is_wide:
                multiply((factor, x, spare), (square, shape))
            else:
                multiply((x, factor, spare), (shape, square))
            x, spare = spare, x
        rows, columns = weight.shape
        gain = max(1, rows / columns) ** 0.5 if self.adjust_lr_fn == "original" else 0.2 * max(rows, columns) ** 0.5
        call(orthogonal.descend, 1, HERE, table, table.shape[1] - 1, gain, x, weight.value)
