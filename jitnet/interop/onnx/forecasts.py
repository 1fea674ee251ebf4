"""A forecast in ONNX, from a row in the series' own units."""

import math

from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.layers import add_network
from jitnet.networks.network import Network
from jitnet.runs.recipe import GROWTH, SeriesInputs


def add_forecast(g: OnnxGraph, net: Network, inputs: SeriesInputs, row: str) -> str:
    """What `Forecaster.forecast` gives for a series that consists of the window. The row and the result are float64.

    The network gets each window less its last value and divided by its spread, so that float32 holds any series.
    """
    zero, one = g.double(0), g.double(1)
    window, rest = g.last_axis(row, 0, inputs.window), g.last_axis(row, inputs.window, inputs.width)
    least = g("ReduceMin", window, [1])
    is_logged = g("Greater", least, zero if inputs.logarithmic else g.double(math.inf))
    seen = g("Where", is_logged, g("Log", window), window)
    level = g.last_axis(seen, inputs.window - 1, inputs.window)
    changes = g("Sub", seen, level)
    unit = one
    for size in (g("Abs", level), g("ReduceMax", g("Abs", changes), [1])):  # the last that is not zero
        unit = g("Where", g("Greater", size, zero), size, unit)
    growth = g("Where", is_logged, g.double(GROWTH), zero)
    scaled = g("Div", g("Concat", changes, growth, axis=1), unit)
    (y,) = add_network(g, net, [g.as_floats(g("Concat", scaled, rest, axis=1))])

    level, unit, is_logged, least = (g("Unsqueeze", each, [2]) for each in (level, unit, is_logged, least))
    y = g("Add", g("Mul", g.as_doubles(y), unit), level)
    y = g("Where", is_logged, g("Exp", y), y)
    has_floor = g("GreaterOrEqual" if inputs.never_negative else "Equal", least, zero)
    return g("Where", g("And", has_floor, g("Less", y, zero)), zero, y)
