"""A parameter as the author of a `Module` or a `CustomLayer` sees it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from jitnet.engine.parameters import Initializer
from jitnet.engine.parameters import Parameter as Held
from jitnet.ir.nodes import Node
from jitnet.ir.operators import Operators
from jitnet.ir.primitive import label
from jitnet.layers.base import LAYERS, Layer
from jitnet.primitives.sources import Read


def _first_value(initializer: Any, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    try:
        return np.broadcast_to(
            initializer(rng, shape) if callable(initializer) else np.asarray(initializer, float), shape
        )
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"A parameter's initializer must be an array of its shape, {shape}, or take (rng, shape) and return one: "
            f"{error}"
        ) from error


@LAYERS.register("parameter")
class Weight(Layer):
    """A `Parameter` in a graph, where it is a layer without inputs."""

    def __init__(
        self, shape: Sequence[int], *, is_weight: bool = True, learned: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._parameters = {"": Parameter(shape, 0.0, is_weight=is_weight, learned=learned)._held}
        self.shape, self.is_weight, self.learned = self._parameters[""].shape, is_weight, learned

    def __call__(self, inputs: Any = ()) -> Node:
        if len(inputs):
            raise ArgumentError('A parameter takes no input. In a config of a graph, give it "from": [].')
        return Node(self, (), self.shape)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Held]:
        return self._parameters

    def _expanded(self, node: Node, inputs: Sequence[Node]) -> Node:
        held = self._parameters[""]
        value = Read(held)() if held.axes is None else ops.transpose(Read(held)(), np.argsort(held.axes).tolist())
        return label(value, (), f"the parameter {self.name!r}")


class Parameter(Operators):
    """An array that a `Module` or a `CustomLayer` learns or keeps. In a graph it is used as a node is.

    Args:
        initializer: The first value, or a function that takes a random generator and the shape and returns it.
        is_weight: False for a bias, which penalties and decay can leave out.
        learned: False for a statistic, which gets no gradient.
    """

    _node: Node | None = None

    def __init__(
        self,
        shape: int | Sequence[int],
        initializer: Initializer | ArrayLike,
        *,
        is_weight: bool = True,
        learned: bool = True,
    ) -> None:
        self._held = Held(
            () if shape in ((), []) else checks.sizes("shape", shape),
            functools.partial(_first_value, initializer),
            is_weight=checks.flag("is_weight", is_weight),
            learned=checks.flag("learned", learned),
        )

    @classmethod
    def _of(cls, held: Held) -> "Parameter":
        parameter = cls.__new__(cls)
        parameter._held = held
        return parameter

    def _as_node(self) -> Node:
        if self._node is None:
            layer = Weight(self._held.shape, is_weight=self._held.is_weight, learned=self._held.learned)
            layer._parameters[""] = self._held
            self._node = layer()
        return self._node

    @property
    def value(self) -> np.ndarray:
        """Assigning to it copies into the same array, which the network's plans point to."""
        if not self._held.has_value:
            raise StateError("A parameter gets its value when its network is made.")
        # Plans keep rearranged copies of a graph's parameters, but not of a custom layer's.
        return self._held.outside_view(self._held.value if self._node is None else self._held.hand_out())

    @value.setter
    def value(self, new: Any) -> None:
        if np.shape(new) != self._held.shape:
            raise ShapeError(f"This parameter's value must have shape {self._held.shape}, got {np.shape(new)}.")
        self.value[...] = new
        if self._node is not None:
            self._held.note_new_value()

    @property
    def frozen(self) -> bool:
        return self._held.frozen
