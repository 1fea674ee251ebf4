"""A network, or a model with its preprocessing, as an ONNX file."""

import json

import numpy as np

from jitnet.data.tables.features import TableInputs
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.layers import add_network
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, require_network
from jitnet.runs.predictor import Predictor
from jitnet.runs.recipe import GROWTH
from jitnet.storage.files import PathLike, write_atomically

# A center of this many scales costs 1% of a scale. Short of a wrong result, callers keep the float32 that they feed.
_FLOAT32_REACH = 300_000


def export_onnx(model: Network | Predictor, path: PathLike) -> None:
    """Write a float32 graph for any batch size, whose arrays are channels last like jitnet's.

    A `Predictor`'s graph also scales a table's numbers and a regression's output, and its recipe goes in the metadata.
    """
    g = OnnxGraph()
    metadata = _add_predictor(g, model) if isinstance(model, Predictor) else _add_bare(g, require_network(model))
    write_atomically(path, g.file_contents(metadata))


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{index}" for index in range(count)]


def _add_bare(g: OnnxGraph, net: Network) -> dict[str, str]:
    described = zip(
        _numbered("input", net._input_count),
        internals_of(net).input_shapes,
        internals_of(net).index_limits,
        strict=True,
    )
    outputs = add_network(g, net, [g.input(name, shape, limit is not None) for name, shape, limit in described])
    for name, value, shape in zip(
        _numbered("output", len(outputs)), outputs, internals_of(net).output_shapes, strict=True
    ):
        g.output(name, value, shape)
    return {}


def _add_predictor(g: OnnxGraph, predictor: Predictor) -> dict[str, str]:
    recipe = predictor._model.recipe
    net, inputs, target = predictor.net, recipe.inputs, recipe.target
    metadata = {"recipe": recipe.model_dump_json(), "classes": json.dumps(predictor.classes)}
    if isinstance(inputs, TableInputs):
        columns = [each.column + f":{each.part}" * (each.part != "number") for each in inputs.numbers]
        columns += [each.column for each in inputs.categories]
        metadata["columns"] = json.dumps(columns)
        # float32 cannot tell apart values such as Unix times, which differ little for their size
        is_double = any(abs(each.center) > _FLOAT32_REACH * each.scale for each in inputs.numbers)
        x = _scaled_table(
            g, g.input("input", (*net.input_shape[:-1], len(columns)), is_double=is_double), inputs, is_double
        )
    elif inputs.kind == "series":
        raw = g.input("input", (inputs.width - 1,))
        window, rest = g.last_axis(raw, 0, inputs.window), g.last_axis(raw, inputs.window, inputs.width)
        growth = g("Add", g("Mul", g.last_axis(raw, 0, 1), 0.0), GROWTH * inputs.logarithmic)
        x = g("Concat", g("Log", window) if inputs.logarithmic else window, growth, rest, axis=-1)
    else:
        x = g.input("input", net.input_shape)
    (y,), (shape,) = add_network(g, net, [x]), internals_of(net).output_shapes
    if inputs.kind == "series":
        g.output("output", g("Exp", y) if inputs.logarithmic else y, shape)
        return metadata
    if target.classifies:
        link = internals_of(net).probability_links()[0]
        used = g.last_axis(y, 0, len(target.classes))
        shares = g("Softmax", used, axis=-1) if link == "softmax" else g("Sigmoid", used) if link else used
        g.output("output", y, shape)
        g.output(
            "probabilities",
            g("Concat", g("Sub", 1.0, shares), shares, axis=-1) if shape == (1,) else shares,
            [len(target.classes)],
        )
        return metadata
    y = g("Add", g("Mul", y, target.scale), target.center)
    if target.last is not None and isinstance(inputs, TableInputs):
        last = g.last_axis(g("Gather", x, -1, axis=1), target.last, target.last + 1)
        number = inputs.numbers[target.last]
        y = g("Add", y, g("Add", g("Mul", last, number.scale), number.center))
    g.output("output", y, shape)
    return metadata


def _scaled_table(g: OnnxGraph, raw: str, inputs: TableInputs, is_double: bool) -> str:
    def constant(values: np.ndarray) -> str:
        return g.constant(values, np.float64 if is_double else np.float32)

    count, parts = len(inputs.numbers), []
    if count:
        numbers = g.last_axis(raw, 0, count)
        center, scale, low, high = np.array([(each.center, each.scale, *each.limits) for each in inputs.numbers]).T
        scaled = g.as_floats(g("Div", g("Sub", numbers, constant(center)), constant(scale)))
        scaled = g("Min", g("Max", scaled, low), high)
        is_missing = g("IsNaN", numbers)
        parts.append(g("Where", is_missing, 0.0, scaled))
        if flagged := [index for index, each in enumerate(inputs.numbers) if each.flagged]:
            parts.append(g("Gather", g.as_floats(is_missing), flagged, axis=-1))
    if inputs.categories:
        parts.append(g.as_floats(g.last_axis(raw, count, count + len(inputs.categories))))
    return g("Concat", *parts, axis=-1)
