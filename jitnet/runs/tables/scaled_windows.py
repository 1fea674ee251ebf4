"""For `--window`: each window is scaled by itself, and a linear path runs beside the model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitnet import ops
from jitnet.data.tables.features import TableInputs
from jitnet.ir.nodes import Input, Node
from jitnet.layers.custom_parameter import Parameter
from jitnet.layers.specs import as_layer
from jitnet.networks.graph import Graph
from jitnet.networks.network import Network
from jitnet.runs.forecasts.scaling import around_level, ridge_around_level
from jitnet.runs.problem import Problem
from jitnet.runs.tables import linear
from jitnet.runs.tables.network import squashed

_MOST_LINEAR_INPUTS = 1024  # from the columns other than the target


class _Views(NamedTuple):
    features: Node  # for the model
    terms: Node | None = None  # for the linear path, if the target is a column of numbers
    unit: Node | None = None  # of the model's output


def _views(raw: Node, data: Problem) -> _Views:
    """The target and the relative columns against their own window, and the level of each that is not relative."""
    inputs, target = data.recipe.inputs, data.recipe.target
    assert isinstance(inputs, TableInputs)
    x, last = as_layer({**data.first_layer, "name": "input"})(raw), target.last
    relative = [index for index, number in enumerate(inputs.numbers) if number.relative]
    shared = [index for index in range(x.shape[-1]) if index not in relative]
    levels = [squashed(x[..., shared])] if shared else []
    if not (own := [index for index in dict.fromkeys([last, *relative]) if index is not None]):
        return _Views(*levels)
    # A window that hardly moves is measured against the usual change, or against its own size.
    values, is_relative = x[..., own], np.isin(own, relative)
    usual = target.scale[0] / inputs.numbers[last].scale if last is not None else 1
    least = ops.square(ops.mean(values, 1, keepdims=True) * (0.05 * is_relative))
    _, changes, spread = around_level(values, 1, least + np.where(is_relative, 1e-9, 0.3 * usual) ** 2)
    features = ops.concatenate([changes / spread, *levels], -1)
    if last is None:
        return _Views(features)
    unit, others = spread[:, 0, :1] / usual, [index for index in shared if index != last]
    terms = [changes[..., 0] / usual, *([unit] if last in relative else [x[:, -1:, last], ops.ones_like(unit)])]
    if others and (steps := min(raw.shape[0], _MOST_LINEAR_INPUTS // len(others))):
        recent = ops.reshape(x[:, -steps:][..., others], (-1, steps * len(others)))
        terms.append(recent * unit if last in relative else recent)
    return _Views(features, ops.concatenate(terms, -1), unit)


def _linear_path(data: Problem, settings: Mapping[str, Any]) -> np.ndarray:
    terms = _views(raw := Input(data.x.shape[1:]), data).terms
    assert terms is not None
    rows = linear.affordable(data.split[0], terms.shape[0], min(20_000, 2**25 // data.x[0].size + 100))
    sizes = np.ones((len(rows), 1)) if data.sample_weight is None else np.sqrt(data.sample_weight[rows, None])
    given = Graph(raw, terms, **settings).predict(windows := data.x[rows])
    wanted = data.recipe.encode(data.y[rows], windows)
    assert data.progress is not None
    return ridge_around_level(given * sizes, wanted * sizes, raw.shape[0], 1, data.progress[rows])[0]


def around(model: Callable[[tuple[int, ...]], Network], data: Problem, settings: Mapping[str, Any]) -> Network:
    """`model` makes a network for a shape."""
    features, terms, unit = _views(raw := Input(data.x.shape[1:]), data)
    y = model(features.shape)(features)
    if terms is None:
        return Graph(raw, y, **settings)
    weights = _linear_path(data, settings)
    return Graph(raw, terms @ Parameter(weights.shape, weights, learned=False) + unit * y, **settings)
