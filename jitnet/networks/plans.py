"""A network's plans: making them, keeping them for the next call, and taking arrays through them."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.compiler.kv_cache import with_kv_cache
from jitnet.compiler.padding import Steps, padded_to
from jitnet.compiler.timeline import Timeline
from jitnet.core.checks import Shape
from jitnet.core.errors import StateError
from jitnet.core.threads import get_threads
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan_cache import Loan, PlanCache, capacity_for
from jitnet.ir.nodes import DType
from jitnet.networks import assembly
from jitnet.networks.inputs import Inputs, batches_of
from jitnet.networks.passes import Prediction, RoundTrip
from jitnet.networks.serving import Serving
from jitnet.products import winograd

_PREDICTION_BATCH = 256
_PREDICTION_VALUES = 1 << 24  # in the widest tensor of a batch, which keeps large images within memory


class _AwaitingBackward(NamedTuple):
    plan: RoundTrip
    give_back: Callable[[], None]
    version: int


_Served = tuple[Hashable, Loan[Any]]  # the form of a call, and its plan


def _give_back(served: _Served | None) -> None:
    if served:
        served[1].give_back()


class Plans:
    """They hold addresses, so a network gets new ones when it is moved, copied or unpickled."""

    def __init__(self, store: ParameterStore, timeline: Timeline, seed: int) -> None:
        self._store, self._timeline = store, timeline
        self._draws = itertools.count(seed % 2**61 + 2**62)  # for noise in prediction, apart from training's
        self._predictions: PlanCache[Prediction] = PlanCache(32)
        self._round_trips: PlanCache[RoundTrip] = PlanCache(4)
        self._awaiting: _AwaitingBackward | None = None
        is_plain = len(timeline.inputs) == len(timeline.outputs) == 1 and not timeline.across_batch
        is_plain &= timeline.inputs[0].dtype is DType.FLOAT
        self._largest_plain_batch = self.prediction_batch() if is_plain else 0
        self._at_hand: dict[str, _Served] = {}  # of one entry at most; a dict hands it over in one step
        self._capacity_for = int if timeline.across_batch else capacity_for

    def key(self) -> Hashable:
        """Changes whenever earlier plans for this network stop being right."""
        return self._store, self._store.frozen, get_threads(), winograd.is_allowed()

    def prediction(
        self, capacity: int, steps: Steps, precision: str = "full", *, carries: bool = False, room: int = 0
    ) -> Loan[Prediction]:
        """`room` is for the past steps of a stream with attention (see `compiler.kv_cache`)."""
        given = capacity, steps, precision, carries, room
        return self._predictions.borrow((self.key(), given), lambda: self._new_prediction(*given))

    def _new_prediction(self, capacity: int, steps: Steps, precision: str, carries: bool, room: int) -> Prediction:
        _give_back(self._at_hand.pop("plan", None))  # so that the cache counts it when it makes room
        timeline = with_kv_cache(self._timeline, room) if room else self._timeline
        graph, state_size = padded_to(timeline, steps), timeline.state_size if carries else None
        return Prediction(self._store, graph, capacity, self._draws, precision=precision, state_size=state_size)

    def prediction_batch(self, steps: int | None = None) -> int:
        """For sequences of up to `steps`."""
        widest = max(self._timeline.widest_step * (steps or 1), self._timeline.widest_sample)
        return min(_PREDICTION_BATCH, capacity_for(max(1, _PREDICTION_VALUES // widest)))

    def serve(self, x: np.ndarray, precision: str) -> np.ndarray | None:
        """The output, or None unless x is one plain batch. Most calls are like the last, so its plan stays on loan."""
        form, served = (x.shape, x.dtype, precision, self.key()), self._at_hand.pop("plan", None)
        if served is None or served[0] != form:
            _give_back(served)
            if not (loan := self._serving(x, precision)):
                return None
            served = form, loan
        try:
            return served[1].plan.answer(x)
        finally:
            if self._at_hand.setdefault("plan", served) is not served:
                _give_back(served)

    def _serving(self, x: np.ndarray, precision: str) -> Loan[Any] | None:
        timeline = self._timeline
        is_plain = x.ndim > 0 and x.dtype.kind in "fiu" and x.shape[1:] == timeline.inputs[0].shape
        if not (is_plain and 0 < len(x) <= self._largest_plain_batch):
            return None
        capacity = capacity_for(len(x))

        def build() -> Serving:
            (limit,) = assembly.index_limits(timeline.inputs, timeline.outputs)
            return Serving(
                self._store, padded_to(timeline, None), capacity, self._draws, limit=limit, precision=precision
            )

        return self._predictions.borrow((self.key(), capacity, precision), build)

    def predict(self, inputs: Inputs, batch_size: int | None, precision: str = "full") -> list[np.ndarray]:
        """An array for each output, with a row for each sample; or, where it has spans, for each step."""
        results: list[np.ndarray] = []
        is_whole = bool(self._timeline.across_batch)
        for rows, count, capacity in batches_of(inputs, self.prediction_batch, batch_size, in_order=is_whole):
            steps = inputs.steps(self._timeline, rows)
            with self.prediction(count if is_whole else capacity, steps, precision) as plan:
                if len(inputs.arrays) == 1 and inputs.spans[0] is None:
                    plan.run_on(inputs.arrays[0][rows])
                else:
                    for port, array, spans in zip(plan.inputs, inputs.arrays, inputs.spans, strict=True):
                        port.fill(array, spans, rows)
                    plan.run(count)
                outputs = list(zip(plan.outputs, inputs.output_spans, strict=True))
                results = results or [port.result(spans, inputs.count) for port, spans in outputs]
                for result, (port, spans) in zip(results, outputs, strict=True):
                    port.read(result, spans, rows, count)
        return results

    def round_trip(self, inputs: Inputs, *, training: bool, of_inputs: tuple[bool, ...]) -> Loan[RoundTrip]:
        capacity = self._capacity_for(inputs.count)
        steps = inputs.steps(self._timeline)

        def build() -> RoundTrip:
            return RoundTrip(self._store, padded_to(self._timeline, steps), capacity, of_inputs, training=training)

        return self._round_trips.borrow((self.key(), capacity, steps, training, of_inputs), build)

    def forward(self, inputs: Inputs, training: bool, random_state: int) -> list[Any]:
        self._release_round_trip()
        loan = self.round_trip(inputs, training=training, of_inputs=(True,) * len(inputs.arrays))
        outputs = loan.plan.forward(inputs, random_state)
        if training:
            self._store.note_new_statistics()
        self._awaiting = _AwaitingBackward(loan.plan, loan.give_back, self._store.version)
        return outputs

    def backward(self, dout: Any, output_shapes: Sequence[Shape]) -> list[Any]:
        if self._awaiting is None:
            raise StateError("backward needs a forward of its own: call net.forward first.")
        if self._awaiting.version != self._store.version:
            raise StateError("The weights have changed, or been frozen, since forward. Call net.forward again.")
        plan = self._awaiting.plan
        results = plan.backward(plan.given.check_like_outputs("dout", dout, output_shapes))
        self._release_round_trip()
        return results

    def _release_round_trip(self) -> None:
        if self._awaiting:
            self._awaiting.give_back()
            self._awaiting = None
