"""What the rest of jitnet asks of a network."""

from typing import Any, Protocol

import numpy as np

from jitnet.compiler.timeline import Timeline
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.core.threads import get_threads
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.engine.plan_cache import PlanCache
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import before_reshaping
from jitnet.networks import assembly
from jitnet.networks.blending import Blend
from jitnet.networks.inputs import Inputs, check_inputs
from jitnet.networks.plans import Plans
from jitnet.networks.probabilities import probability_link


class Internals:
    """`internals_of(net)`. It is no part of the released interface, and may change with the engine."""

    def __init__(
        self, timeline: Timeline, parameters: dict[str, Parameter], links: list[str | None], seed: int
    ) -> None:
        self.seed = seed
        self.timeline = timeline  # the graph that runs, with nested networks and shorthands expanded
        self.parameters = parameters  # by their keys in the state dict
        self.input_shapes: list[Shape] = [node.shape for node in timeline.inputs]
        self.output_shapes: list[Shape] = [node.shape for node in timeline.outputs]
        self.index_limits = assembly.index_limits(timeline.inputs, timeline.outputs)
        self.links = links  # how the training loss made probabilities of each output
        self.random_state = 0  # counts training passes, for dropout
        self.recipe: dict[str, Any] | None = None  # how `jitnet train` got from raw files to it and back

    def move_into(self, store: ParameterStore) -> None:
        self.store, self.plans = store, Plans(store, self.timeline, self.seed)
        self.flat = store.stretch_of(list(self.parameters.values()))  # its own weights and gradients in the store
        self._blends: PlanCache[Blend] = PlanCache(2)

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if key not in ("timeline", "store", "plans", "flat", "_blends")
        }

    def blend(self, source: "Internals", share: float) -> None:
        with self._blends.borrow((source.flat, get_threads()), lambda: self._plan_blend(source)) as plan:
            plan.run(share)

    def _plan_blend(self, source: "Internals") -> Blend:
        own, other = (
            [
                f"{each.store.dtype} on {each.store.device.name}",
                *(f"{p.shape}" for p in each.parameters.values()),
                "no more",
            ]
            for each in (self, source)
        )
        for mine, theirs in zip(own, other, strict=False):
            if mine != theirs:
                raise ShapeError(
                    f"blend needs parameters alike, but this network has {mine} where the other has {theirs}."
                )
        return Blend(self.store, self.flat.values, source.flat.values)

    def final_nodes(self) -> list[Node]:
        """What computes each output, with changes of shape looked through."""
        return list(map(before_reshaping, self.timeline.outputs))

    def probability_links(self) -> list[str | None]:
        """What `predict_proba` applies to each output."""
        return list(map(probability_link, self.final_nodes(), self.links, self.output_shapes))

    def check_inputs(
        self, x: Any, lengths: Any = None, *, name: str = "x", finite: bool = True, in_steps: bool = False
    ) -> Inputs:
        return check_inputs(
            self.timeline, self.index_limits, self.store.dtype if finite else None, name, x, lengths, in_steps
        )


class HasInternals(Protocol):
    dtype: np.dtype
    _internals: Internals


def internals_of(net: HasInternals) -> Internals:
    return net._internals
