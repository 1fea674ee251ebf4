"""The keys and values that a stream through causal attention keeps of its earlier steps."""

import numpy as np

from jitnet.networks.passes import Prediction

_FIRST_ROOM = 64


class Past:
    """A stream's own copy of what its plan holds, since another stream may use that plan in between."""

    def __init__(self) -> None:
        self.steps, self._arrays, self._mark = 0, list[np.ndarray](), object()

    @property
    def room(self) -> int:
        """With that for the next step."""
        return max(_FIRST_ROOM, 1 << self.steps.bit_length())

    def lend(self, plan: Prediction, first_input: int) -> None:
        step, *pasts = (port.array for port in plan.inputs[first_input:])
        step[0] = self.steps
        if plan.holds is not self._mark:
            for index, past in enumerate(pasts):
                past[..., self.steps :, :] = 0
                if self.steps:
                    past[..., : self.steps, :] = self._arrays[index][..., : self.steps, :]
        plan.holds = None  # until the step has been taken

    def take_step(self, plan: Prediction, first_input: int) -> None:
        pasts = [port.array for port in plan.inputs[first_input + 1 :]]
        if not self._arrays or self._arrays[0].shape != pasts[0].shape:
            self._arrays = [past.copy() for past in pasts]
        for own, past in zip(self._arrays, pasts, strict=True):
            own[..., self.steps, :] = past[..., self.steps, :]
        self.steps += 1
        plan.holds = self._mark = object()
