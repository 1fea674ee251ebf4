"""What the rest of jitnet asks of a network."""

import itertools
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from jitnet.compiler.timeline import Timeline
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError, StateError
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
from jitnet.primitives.sources import Read

_PASSES = itertools.count(1)  # orders the backward passes of all networks


class Attachments(dict[str, np.ndarray]):
    """Arrays that are stored with a network but are no part of it. They never change, so copies share them."""

    def __deepcopy__(self, memo: object) -> "Attachments":
        return self


class Internals:
    """`internals_of(net)`. It is no part of the released interface, and may change with the engine.

    Attributes:
        timeline: The graph of primitives that runs, and which of its values are sequences.
        parameters: Each parameter once, by its first key in the state dict. Those that it holds fixed are left out.
        links: For each output, how the training loss made probabilities of it.
        random_state: Counts the training passes, so that each has its own dropout masks.
        recipe: How `jitnet train` got from raw files to the inputs, and back from the outputs.
        attachments: What else its file holds, such as a tokenizer or the weights of the recipe's text features.
    """

    store: ParameterStore
    # The latest pass that changed its gradients, and the latest that did so without adding to the earlier ones
    _written_at = _replaced_at = 0

    def __init__(self, links: list[str | None], seed: int) -> None:
        self.links, self.seed, self.random_state = links, seed, 0
        self.recipe: dict[str, Any] | None = None
        self.attachments = Attachments()

    def set_graph(self, timeline: Timeline, parameters: Iterable[tuple[str, Parameter]]) -> None:
        reads = [node.op for node in timeline.nodes if isinstance(node.op, Read)]
        fixed = {each.parameter for each in reads} - {each.parameter for each in reads if not each.is_fixed}
        first_keys: dict[Parameter, str] = {}
        for key, parameter in parameters:
            if parameter not in fixed:
                first_keys.setdefault(parameter, key)
        self.timeline, self.parameters = timeline, {key: parameter for parameter, key in first_keys.items()}
        self.input_shapes: list[Shape] = [node.shape for node in timeline.inputs]
        self.output_shapes: list[Shape] = [node.shape for node in timeline.outputs]
        self.index_limits = assembly.index_limits(timeline.inputs, timeline.outputs)

    def move_into(self, store: ParameterStore) -> None:
        if hasattr(self, "store"):
            self.store.users.discard(self)
        store.users.add(self)
        self.store, self.plans, self.device = store, Plans(store, self.timeline, self.seed), store.device.name
        self.flat = store.view_of(self.parameters.values())
        self._blends: PlanCache[Blend] = PlanCache(2)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("links", "seed", "random_state", "recipe", "attachments", "device")}

    def note_gradients(self, *, accumulated: bool = False) -> None:
        self.store.note_gradients()
        self._written_at = next(_PASSES)
        if not accumulated:
            self._replaced_at = self._written_at

    def require_whole_gradients(self) -> None:
        """A parameter has one gradient, so another network's pass replaces those of the layers that it shares."""
        later = (each for each in self.store.users if each._replaced_at > self._written_at)
        replaced = {parameter for each in later for parameter in each.parameters.values()}
        if replaced and len({each in replaced for each in self.parameters.values() if each.trainable}) > 1:
            raise StateError(
                "Another network has since replaced the gradients of the layers that it shares with this one. "
                "Step each network right after its own backward, or add them up with accumulate=True."
            )

    def blend(self, source: "Internals", share: float) -> None:
        with self._blends.borrow((source.flat, get_threads()), lambda: self._plan_blend(source)) as plan:
            plan.run(share)

    def _plan_blend(self, source: "Internals") -> Blend:
        own, other = (
            [
                f"{each.store.dtype} on {each.store.device.name}",
                *(f"{p.shape}" for p in each.parameters.values()),
                "no more",
                *(
                    f"{key!r} stored with the axes {p.axes}"
                    for key, p in zip(self.parameters, each.parameters.values(), strict=False)
                ),
            ]
            for each in (self, source)
        )
        for mine, theirs in zip(own, other, strict=False):
            if mine != theirs:
                raise ShapeError(
                    f"blend needs parameters alike, but this network has {mine} where the other has {theirs}."
                )
        return Blend(self.store, self.parameters.values(), source.parameters.values())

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
