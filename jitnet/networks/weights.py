"""The part of a network that gives out and takes in its weights and gradients."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.layers.base import Composite, positions_in
from jitnet.layers.shapes import Flatten
from jitnet.networks import state
from jitnet.networks.timeline import Timeline


class Weights(Composite):
    store: ParameterStore
    timeline: Timeline

    def flat(self, buffer: np.ndarray) -> np.ndarray:
        """This network's stretch of one of the store's buffers. A nested network shares its parent's store."""
        parameters = [parameter for _, parameter in self.named_parameters()]
        return buffer[parameters[0].offset : parameters[-1].offset + parameters[-1].size] if parameters else buffer[:0]

    @property
    def flat_offset(self) -> int:
        """Where that stretch begins."""
        return next((parameter.offset for _, parameter in self.named_parameters()), 0)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all parameters and statistics, with PyTorch's keys and layouts."""
        return state.copies_of(dict(self.named_parameters()), "value")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> state.SkippedKeys:
        """Take over arrays or PyTorch tensors. With `strict=False`, missing and unknown keys are skipped."""
        skipped = state.assign(dict(self.named_parameters()), "value", state_dict, strict)
        self.store.version += 1
        if any(type(value).__module__.startswith("torch") for value in state_dict.values()):
            self._warn_of_flatten_order()
        return skipped

    def _warn_of_flatten_order(self) -> None:
        for node in self.timeline.nodes:
            if isinstance(node.layer, Flatten) and not node.layer.channels_first:
                shape = node.inputs[0].shape
                if min(positions_in(shape), shape[-1]) > 1:
                    message = f"PyTorch flattens channels first, and layer {node.layer.name!r} does not. "
                    warnings.warn(message + "For its weights, use Flatten(channels_first=True).", stacklevel=3)

    def _learned(self) -> dict[str, Parameter]:
        return {key: parameter for key, parameter in self.named_parameters() if parameter.learned}

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the latest gradients, keyed and laid out like the state dict. Those of frozen layers are zero."""
        return state.copies_of(self._learned(), "gradient")

    def set_gradients(self, gradients: Mapping[str, Any]) -> None:
        state.assign(self._learned(), "gradient", gradients, strict=True)
        self.store.has_gradients = True
