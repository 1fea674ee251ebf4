"""Taking back what custom layers noted of a batch that was not learned."""

from collections.abc import Callable

from jitnet.engine.parameters import Parameter
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.primitives.custom import CallPython


def custom_statistics(net: Network) -> list[Parameter]:
    calls = [node.op for node in internals_of(net).timeline.nodes if isinstance(node.op, CallPython)]
    return [each for call in calls for each in call.statistics]


def undo_for(statistics: list[Parameter]) -> Callable[[], None]:
    """A function that gives them back the values that they have now."""
    saved = [each.value.copy() for each in statistics]

    def undo() -> None:
        for each, value in zip(statistics, saved, strict=True):
            each.value[...] = value

    return undo
