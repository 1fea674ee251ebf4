"""Sequences a window at a time, with the state carried on: truncated BPTT, and RTRL's windows of one step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.compile import Kernel
from jitnet.core.errors import ArgumentError
from jitnet.core.ranks import Ranks
from jitnet.engine.operands import HERE
from jitnet.ir.primitive import TimeUse
from jitnet.kernels import copies, losses
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.rtrl import needs as rtrl_needs
from jitnet.training.rtrl import sensitivities as rtrl
from jitnet.training.samples import Samples
from jitnet.training.steps.plan import StepPlan

_STEPS_WITHOUT_GRADIENT = 64  # in a window, when RTRL's trainer only evaluates


@dataclass(frozen=True)
class Windowing:
    steps: int
    is_rtrl: bool

    def for_evaluation(self) -> "Windowing":
        return Windowing(_STEPS_WITHOUT_GRADIENT, False) if self.is_rtrl else self


def windowing_for(net: Network, objective: Objective, algorithm: str, truncate: int | None) -> Windowing | None:
    """None if sequences are taken whole, or there are none. Raises if the network does not allow the choice."""
    is_rtrl = checks.choice("algorithm", algorithm, ("bptt", "rtrl")) == "rtrl"
    if truncate is not None:
        if is_rtrl:
            raise ArgumentError('truncate goes with algorithm="bptt". RTRL is exact over the whole sequence.')
        if not internals_of(net).timeline.has_sequences:
            raise ArgumentError("truncate needs a network with a recurrent layer.")
    if not internals_of(net).timeline.has_sequences or not (is_rtrl or truncate is not None):
        return None
    hint = 'Train it on whole sequences, with a Trainer and algorithm="bptt" without truncate.'
    internals_of(net).timeline.require(TimeUse.PAST, "RTRL" if is_rtrl else "Truncation", hint)
    internals_of(net).timeline.require_noise_for_each_step("RTRL" if is_rtrl else "Truncation", training=True)
    for loss in objective.losses:
        if loss._joins_positions:
            raise ArgumentError(f"{loss!r} needs all the steps at once. {hint}")
    if is_rtrl:
        internals_of(net).timeline.require_separate_samples("RTRL")
        rtrl_needs.check_feasible(internals_of(net).timeline, 1, net.dtype)
    return Windowing(1 if is_rtrl else checks.integer("truncate", truncate), is_rtrl)


class WindowPlan(StepPlan):
    """The programs for one window. Without `windowing`, the window is a whole sample.

    `pass_on` takes the state through a window that has no targets. `learn` also adds the window's gradient to
    `gathered`, and `apply` updates the weights with `scale[0]` times that and clears it. `learn_and_apply` is both.
    Without `gathered`, that is the only one of the three that makes sense.
    """

    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer | None,
        like: Samples,
        capacity: int,
        windowing: Windowing | None,
        ranks: Ranks,
        gathered: np.ndarray | None,
        **options: Any,
    ) -> None:
        is_rtrl, steps = windowing and windowing.is_rtrl, windowing.steps if windowing else None
        work = rtrl_needs.check_feasible(internals_of(net).timeline, capacity, net.dtype) if is_rtrl else 0
        super().__init__(
            net, objective, optimizer, like, capacity, steps, ranks, carries=True, rtrl_work=work, **options
        )
        plan, gradients = self._plan, internals_of(net).flat.gradients
        assert plan.carry
        self.carry, self.scale = plan.carry, plan.array(1)
        self.scale[0] = 1
        total = gradients if gathered is None else gathered

        def over_weights(kernel: Kernel, *arguments: Any) -> None:
            """Call a kernel on the network's own parts of the flat arrays among the arguments."""
            for part in internals_of(net).flat.parts:
                given = (each[part] if each is gradients or each is total else each for each in arguments)
                size = part.stop - part.start
                plan.across(kernel, -(-size // copies.SUM_BLOCK), HERE, *given, work=4 * size)

        self.sensitivities = rtrl.Sensitivities(self.pipeline.compilation) if is_rtrl else None

        plan.new_section(plan.work)
        self._add_losses()
        if self._learns:
            over_weights(losses.halt_if_huge, gradients, plan.counters)
        if gathered is not None:
            over_weights(copies.add_blocks, gradients, gathered)

        plan.new_section(plan.work)
        if self.sensitivities:
            self.sensitivities.advance(total, internals_of(net).flat.offset)
        plan.defer(copies.copy, 1, self.carry.after, self.carry.before)
        self.has_moved_on = plan.array(1)
        plan.defer(copies.fill, 1, 1.0, self.has_moved_on)
        plan.run_deferred()

        plan.new_section(self.pipeline.compilation.work)
        if self.sensitivities:
            over_weights(losses.halt_if_huge, total, plan.counters)
        if gathered is not None:
            over_weights(copies.move_blocks, gathered, self.scale, gradients)
        self._add_update(1, has_checked=True)
        self._pass_on, self._learn, self._learn_and_apply, self.apply = plan.link(
            joins=[(0, 2), (0, 1, 2), (0, 1, 2, 3), (3,)]
        )

    def run(self, batch: int, windows: int, *, has_targets: bool, applies: bool = False) -> bool:
        """False if a loss or a gradient overflowed. The weights are then as they were."""
        program = self._learn_and_apply if applies else self._learn if has_targets else self._pass_on
        self._seed()
        if self.sensitivities:
            self.sensitivities.has_error[0] = has_targets
        if not program.run(batch, windows):
            return False
        self._count(windows)
        if self.sensitivities:
            self.sensitivities.clock[0] += windows
        return True

    def forget(self) -> None:
        self.carry.before.fill(0)
        if self.sensitivities:
            self.sensitivities.clear()
