"""Taking back what custom layers noted of a batch that was not learned."""

from collections.abc import Callable

from jitnet.engine.parameters import Parameter
from jitnet.layers.custom import CustomLayer
from jitnet.networks.network import Network


def custom_statistics(net: Network) -> list[Parameter]:
    layers = [layer for _, layer in net._named_layers() if isinstance(layer, CustomLayer)]
    return [each for layer in layers for each in layer._statistics]


def undo_for(statistics: list[Parameter]) -> Callable[[], None]:
    """A function that gives them back the values that they have now."""
    saved = [each.value.copy() for each in statistics]

    def undo() -> None:
        for each, value in zip(statistics, saved, strict=True):
            each.value[...] = value

    return undo
