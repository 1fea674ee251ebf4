"""A forecast in ONNX, from a row in the series' own units."""

import math

import numpy as np

from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.missing import filled, without_stand_ins
from jitnet.interop.onnx.writer import add_network
from jitnet.networks.network import Network
from jitnet.runs.recipe import GROWTH, SeriesInputs


def given_width(inputs: SeriesInputs) -> int:
    """Of the file's row, which lacks the values that follow from the window."""
    return inputs.width - (3 if inputs.lags else 1)


def add_forecast(g: OnnxGraph, net: Network, inputs: SeriesInputs, row: str, is_double: bool) -> str:
    """What `Forecaster.forecast` gives for a series that consists of the window. The result is float64.

    The network gets each window less its last value and divided by its spread, so that float32 holds any series.
    """
    zero, one, given = g.double(0), g.double(1), g.last_axis(row, 0, inputs.window)
    row = _completed(g, inputs, row, is_double)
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
    parts = [scaled, rest]
    if inputs.lags:  # the series begins with its first value that is not missing
        has_begun = g("Greater", g("CumSum", g.as_doubles(g("Not", g("IsNaN", given))), 1), zero)
        parts.append(g("Where", is_logged, g.double(-1e15), g("Div", g("Sub", zero, level), unit)))
        parts.append(g("ReduceSum", g.as_doubles(has_begun), [1]))
    (y,) = add_network(g, net, [g.as_floats(g("Concat", *parts, axis=1))])

    level, unit, is_logged, least = (g("Unsqueeze", each, [2]) for each in (level, unit, is_logged, least))
    y = g("Add", g("Mul", g.as_doubles(y), unit), level)
    y = g("Where", is_logged, g("Exp", y), y)
    has_floor = g("GreaterOrEqual" if inputs.never_negative else "Equal", least, zero)
    return g("Where", g("And", has_floor, g("Less", y, zero)), zero, y)


def _positions(inputs: SeriesInputs) -> list[np.ndarray]:
    """For the target and each covariate, where its steps lie in the row."""
    recent = inputs.window + np.arange(inputs.covariates * inputs.recent).reshape(-1, inputs.recent)
    ahead = inputs.window + recent.size + np.arange(inputs.known_count * inputs.steps).reshape(-1, inputs.steps)
    unknown = inputs.covariates - inputs.known_count
    return [np.arange(inputs.window), *recent[:unknown], *np.hstack([recent[unknown:], ahead])]


def _completed(g: OnnxGraph, inputs: SeriesInputs, row: str, is_double: bool) -> str:
    """In float64, with missing values filled as `Windows` fills them. A target without any value stays NaN."""
    size, series = given_width(inputs), _positions(inputs)
    stand_ins, centers = [list[float]()] * size, np.zeros(size)
    for number, positions in zip(inputs.table.numbers, series, strict=False):  # a category's indicators have neither
        for position in positions:
            stand_ins[position], centers[position] = number.stand_ins, number.center
    centers[: inputs.window] = np.nan
    row = without_stand_ins(g, row, stand_ins, np.float64 if is_double else np.float32)
    row = g.as_doubles(filled(g, row, size, series))
    return g("Where", g("IsNaN", row), g.double(centers), row)
