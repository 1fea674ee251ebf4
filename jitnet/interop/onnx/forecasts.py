"""A forecast in ONNX, from a row in the series' own units."""

import math

import numpy as np

from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.missing import filled, without_stand_ins
from jitnet.interop.onnx.writer import add_network
from jitnet.networks.network import Network
from jitnet.runs.forecasts.forecaster import FEWEST_FOR_A_BAND, reach_of_random_walk
from jitnet.runs.forecasts.windows import RARE_FOR_OLD_ITEMS, longest_gap
from jitnet.runs.recipe import GROWTH, SeriesInputs


def given_width(inputs: SeriesInputs) -> int:
    """Of the file's row, which lacks the values that follow from the window."""
    return inputs.width - (3 if inputs.lags else 1)


def add_forecast(g: OnnxGraph, net: Network, inputs: SeriesInputs, row: str, is_double: bool) -> str:
    """What `Forecaster.forecast` gives for a series that consists of the window. The result is float64.

    The network gets each window less its last value and divided by its spread, so that float32 holds any series.
    """
    zero, one = g.double(0), g.double(1)
    given, row = _completed(g, inputs, row, is_double)
    least = g("ReduceMin", g.last_axis(row, 0, inputs.window), [1])
    start = _start(g, inputs, g.last_axis(given, 0, inputs.window))
    history = g("Sub", g.double(inputs.window), start)
    row = _padded(g, inputs, row, start, history)
    window, rest = g.last_axis(row, 0, inputs.window), g.last_axis(row, inputs.window, inputs.width)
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
    if inputs.lags:
        parts += g("Where", is_logged, g.double(-1e15), g("Div", g("Sub", zero, level), unit)), history
    (y,) = add_network(g, net, [g.as_floats(g("Concat", *parts, axis=1))])

    level, unit, is_logged, least, history = (
        g("Unsqueeze", each, [2]) for each in (level, unit, is_logged, least, history)
    )
    y = g("Add", g("Mul", g.as_doubles(y), unit), level)
    y = g("Where", is_logged, g("Exp", y), y)
    middle, is_new = g.last_axis(y, 0, 1), g("Less", history, g.double(FEWEST_FOR_A_BAND))
    reach = g("Where", is_new, g("Mul", g("Abs", middle), g.double(reach_of_random_walk(inputs)[:, None])), zero)
    low = g("Min", g.last_axis(y, 1, 2), g("Sub", middle, reach))
    y = g("Concat", middle, low, g("Max", g.last_axis(y, 2, 3), g("Add", middle, reach)), axis=2)
    has_floor = g("GreaterOrEqual" if inputs.never_negative else "Equal", least, zero)
    return g("Where", g("And", has_floor, g("Less", y, zero)), zero, y)


def _positions(inputs: SeriesInputs) -> list[np.ndarray]:
    """For the target and each covariate, where its steps lie in the row."""
    recent = inputs.window + np.arange(inputs.covariates * inputs.recent).reshape(-1, inputs.recent)
    ahead = inputs.window + recent.size + np.arange(inputs.known_count * inputs.steps).reshape(-1, inputs.steps)
    unknown = inputs.covariates - inputs.known_count
    return [np.arange(inputs.window), *recent[:unknown], *np.hstack([recent[unknown:], ahead])]


def _completed(g: OnnxGraph, inputs: SeriesInputs, row: str, is_double: bool) -> tuple[str, str]:
    """The row in float64, before and after it is filled as `Windows` fills it. A target without any value stays NaN."""
    size, series = given_width(inputs), _positions(inputs)
    stand_ins, centers = [list[float]()] * size, np.zeros(size)
    for number, positions in zip(inputs.table.numbers, series, strict=False):  # a category's indicators have neither
        for position in positions:
            stand_ins[position], centers[position] = number.stand_ins, number.center
    centers[: inputs.window] = np.nan
    row = without_stand_ins(g, row, stand_ins, np.float64 if is_double else np.float32)
    whole = g.as_doubles(filled(g, row, size, series))
    return g.as_doubles(row), g("Where", g("IsNaN", whole), g.double(centers), whole)


def _start(g: OnnxGraph, inputs: SeriesInputs, values: str) -> str:
    """The step at which the window's last stretch begins: its first value, a launch, or the end of a long gap."""
    size, zero, one = inputs.window, g.double(0), g.double(1)
    steps, is_present = g.double(np.arange(size)), g("Not", g("IsNaN", values))

    def first(is_chosen: str) -> str:
        return g("ReduceMin", g("Where", is_chosen, steps, g.double(size - 1)), [1])

    def largest(is_chosen: str, numbers: str) -> str:
        return g("ReduceMax", g("Where", is_chosen, numbers, zero), [1])

    def steps_since(is_chosen: str) -> str:
        """Before the first that is chosen, it is negative."""
        return g("Sub", steps, filled(g, g("Where", is_chosen, steps, g.double(np.nan)), size, [np.arange(size)]))

    start = first(is_present)
    if inputs.lags:  # the rule of `windows._launch`
        is_sale = g("Greater", g("Abs", values), zero)
        launch, last = first(is_sale), largest(is_present, steps)
        zeros = g("Sub", launch, start)
        is_early_zero = g("And", is_present, g("Less", steps, launch))
        has_no_gap = g("Equal", g("ReduceSum", g.as_doubles(is_early_zero), [1]), zeros)
        pause = largest(g("LessOrEqual", steps, last), steps_since(is_sale))
        # The places that each sale could have had, beside those before it
        places = g("Sub", g("Add", g("Sub", last, start), one), g("CumSum", g.as_doubles(is_sale), 1, exclusive=1))
        shares = g("Where", is_sale, g("Div", g("Sub", places, zeros), places), one)
        is_rare = g("Less", g("ReduceSum", g("Log", shares), [1]), g.double(math.log(RARE_FOR_OLD_ITEMS)))
        is_launch = g("And", g("And", has_no_gap, is_rare), g("Less", g("Add", pause, pause), zeros))
        start = g("Where", is_launch, launch, start)
    missing_before = g("Gather", steps_since(is_present), np.arange(-1, size - 1).clip(0), axis=1)
    ends_gap = g("And", is_present, g("GreaterOrEqual", missing_before, g.double(longest_gap(inputs))))
    return g("Max", start, largest(ends_gap, steps))


def _padded(g: OnnxGraph, inputs: SeriesInputs, row: str, start: str, history: str) -> str:
    """The steps before the start repeat the first season, or the first step if there is no whole season."""
    times = np.full(given_width(inputs), inputs.window)
    for positions, past in zip(_positions(inputs), [inputs.window, *[inputs.recent] * inputs.covariates], strict=True):
        times[positions[:past]] = np.arange(inputs.window - past, inputs.window)
    places = g.as_integers(g("Sub", g.double(times), start))
    period = g("Where", g("Less", history, g.double(inputs.season)), 1, inputs.season)
    shifts = g("Where", g("Less", places, 0), g("Sub", g("Mod", places, period), places), 0)
    return g("GatherElements", row, g("Add", np.arange(len(times)), shifts), axis=1)
