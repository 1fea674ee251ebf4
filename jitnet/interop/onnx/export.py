"""A network, or a model with its preprocessing, as an ONNX file."""

import json

import numpy as np

from jitnet.core.errors import ConversionError
from jitnet.data.tables.features import TableInputs
from jitnet.interop.onnx.elementwise import sigmoid
from jitnet.interop.onnx.forecasts import add_forecast, given_width
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.lengths import add_network_with_lengths, takes_lengths
from jitnet.interop.onnx.missing import filled, without_stand_ins
from jitnet.interop.onnx.writer import add_network
from jitnet.ir.nodes import DType
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, require_network
from jitnet.runs.predict.predictor import Predictor
from jitnet.runs.recipe import Recipe, SeriesInputs
from jitnet.storage.files import PathLike, write_atomically

# A center of this many scales costs 1% of a scale. Short of a wrong result, callers keep the float32 that they feed.
_FLOAT32_REACH = 300_000


def export_onnx(model: Network | Predictor, path: PathLike) -> None:
    """Write a float32 graph for any batch size, whose arrays are channels last like jitnet's.

    A network over sequences also takes their `lengths`, which may be left out.
    A `Predictor`'s graph also scales a table's numbers and a regression's output, and its recipe goes in the metadata.
    """
    g = OnnxGraph()
    metadata = _add_predictor(g, model) if isinstance(model, Predictor) else _add_bare(g, require_network(model))
    write_atomically(path, g.file_contents(metadata))


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{index}" for index in range(count)]


def _add_bare(g: OnnxGraph, net: Network) -> dict[str, str]:
    timeline, inputs = internals_of(net).timeline, []
    for name, x, limit in zip(
        _numbered("input", net._input_count), timeline.inputs, internals_of(net).index_limits, strict=True
    ):
        inputs.append(g.input(name, x.shape, is_integer=limit is not None or x.dtype is DType.INT64))
    if takes_lengths(internals_of(net).timeline):
        outputs = add_network_with_lengths(g, net, inputs, _numbered("lengths", len(inputs)))
    else:
        outputs = add_network(g, net, inputs)
    for name, value, y in zip(_numbered("output", len(outputs)), outputs, timeline.outputs, strict=True):
        g.output(name, value, y.shape, is_integer=y.dtype is DType.INT64)
    return {}


def _add_predictor(g: OnnxGraph, predictor: Predictor) -> dict[str, str]:
    recipe, net = predictor._model.recipe, predictor.net
    inputs, target, (shape,) = recipe.inputs, recipe.target, internals_of(net).output_shapes
    metadata = {"recipe": recipe.model_dump_json(), "classes": json.dumps(predictor.classes)}
    if isinstance(inputs, SeriesInputs):
        number = inputs.table.numbers[0]
        is_double = _needs_float64(number.center, number.scale)
        y = add_forecast(g, net, inputs, g.input("input", (given_width(inputs),), is_double=is_double), is_double)
        g.output("output", y if is_double else g.as_floats(y), shape, is_double)
        return metadata
    if isinstance(inputs, TableInputs):
        if inputs.texts:
            text = inputs.texts[0]
            raise ConversionError(
                f"The model reads the free text in {text.column!r}, which ONNX cannot do. Predict with jitnet, or "
                f"train again with --drop {text.column!r}."
            )
        columns = [each.column if each.part == "number" else f"{each.column}:{each.part}" for each in inputs.numbers]
        columns += [each.column for each in inputs.categories]
        metadata["columns"] = json.dumps(columns)
        is_double = any(_needs_float64(each.center, each.scale) for each in inputs.numbers)
        x = _scaled_table(
            g, g.input("input", (*net.input_shape[:-1], len(columns)), is_double=is_double), inputs, is_double
        )
    else:
        x = g.input("input", net.input_shape)
    (y,) = add_network(g, net, [x])
    if target.classifies:
        g.output("output", y, shape)
        g.output("probabilities", _probabilities(g, net, y, len(target.classes)), [len(target.classes)])
    else:
        _add_values(g, recipe, x, y)
    return metadata


def _needs_float64(center: float, scale: float) -> bool:
    """float32 cannot tell apart values such as Unix times, which differ little for their size."""
    return abs(center) > _FLOAT32_REACH * scale


def _probabilities(g: OnnxGraph, net: Network, y: str, classes: int) -> str:
    link, used = internals_of(net).probability_links()[0], g.last_axis(y, 0, classes)
    if internals_of(net).output_shapes[0] != (1,):
        return g("Softmax", used, axis=-1) if link == "softmax" else sigmoid(g, used) if link else used
    if link:
        return sigmoid(g, g("Mul", y, [-1.0, 1.0]))
    return g("Concat", g("Sub", 1.0, y), y, axis=-1)


def _add_values(g: OnnxGraph, recipe: Recipe, x: str, y: str) -> None:
    """As `Recipe.decode` makes them from the network's input and output."""
    inputs, target = recipe.inputs, recipe.target
    is_double = any(map(_needs_float64, target.center, target.scale))
    y = g("Add", g("Mul", g.as_doubles(y), g.double(target.scale)), g.double(target.center))
    if logarithm := target.logarithm:
        y, (low, high) = g("Mul", g("Exp", y), g.double(logarithm.smearing)), map(g.double, logarithm.bounds)
        y = g("Sub", g("Min", g("Max", y, low), high), g.double(logarithm.offset))
    if target.last is not None and isinstance(inputs, TableInputs):
        last = g.as_doubles(g.last_axis(g("Gather", x, -1, axis=1), target.last, target.last + 1))
        number = inputs.numbers[target.last]
        y = g("Add", y, g("Add", g("Mul", last, g.double(number.scale)), g.double(number.center)))
        is_double = _needs_float64(number.center, number.scale)
    g.output("output", y if is_double else g.as_floats(y), [len(target.center)], is_double)


def _scaled_table(g: OnnxGraph, raw: str, inputs: TableInputs, is_double: bool) -> str:
    count, real, parts = len(inputs.numbers), np.float64 if is_double else np.float32, []
    if count:
        given = g.last_axis(raw, 0, count)
        numbers = without_stand_ins(g, given, [each.stand_ins for each in inputs.numbers], real)
        center, scale, low, high = np.array([(each.center, each.scale, *each.limits) for each in inputs.numbers]).T
        scaled = g.as_floats(g("Div", g("Sub", numbers, g.constant(center, real)), g.constant(scale, real)))
        is_missing = g("IsNaN", numbers)
        scaled = g("Where", is_missing, np.nan, g("Min", g("Max", scaled, low), high))
        if inputs.fills and inputs.window:
            scaled = filled(g, scaled, inputs.window, [np.arange(inputs.window)])
        parts.append(g("Where", g("IsNaN", scaled), 0.0, scaled))
        if flagged := [index for index, each in enumerate(inputs.numbers) if each.flagged]:
            parts.append(g("Gather", g.as_floats(is_missing), flagged, axis=-1))
        if marks := [(index, value) for index, value in inputs.flags if value is not None]:
            indices, values = zip(*marks, strict=True)
            marked = g("Gather", given, list(indices), axis=-1)
            parts.append(g.as_floats(g("Equal", marked, g.constant(values, real))))
    if inputs.categories:
        codes = g.as_floats(g.last_axis(raw, count, count + len(inputs.categories)))
        of_missing = [each.values.index(None) if None in each.values else -1 for each in inputs.categories]
        parts.append(g("Where", g("IsNaN", codes), np.array(of_missing, float), codes))
    return g("Concat", *parts, axis=-1)
