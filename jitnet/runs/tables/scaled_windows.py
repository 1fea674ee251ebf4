"""For `--window`: each window is scaled by itself, and a linear path runs beside the model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitnet import ops
from jitnet.data.tables import reading, stand_ins
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.ir.nodes import Input, Node
from jitnet.layers.custom_parameter import Parameter
from jitnet.layers.specs import as_layer
from jitnet.networks.graph import Graph
from jitnet.networks.network import Network
from jitnet.runs.problem import Problem
from jitnet.runs.tables import linear

_UNLIKE = 10  # the ratio of two series' sizes from which they cannot share a scale
_MOST_LINEAR_INPUTS = 1024  # from the columns other than the target


def squashed(x: Node) -> Node:
    """Nearly x itself up to about 2, and never beyond ±3."""
    return x / ops.sqrt(1 + x * x / 9)


def _sizes(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Each series' root mean square, or zero if it has no value. Series −1 comes last."""
    is_there = ~np.isnan(values)
    counts, sums = (np.bincount(groups[is_there] % count, each, count) for each in (None, values[is_there] ** 2))
    return np.sqrt(sums / np.maximum(counts, 1))


def relative_columns(table: Table, roles: Mapping[str, Role], groups: np.ndarray, style: TextStyle) -> dict[str, float]:
    """The columns of numbers whose size differs much between the series, each with a size in between."""
    found = {}
    for name, role in roles.items() if groups.any() else ():
        if role.kind == "number":
            values = reading.as_numbers(table[name], table.decimal, style.missing, role.unit).values
            values = stand_ins.without(values, role.stand_ins)
            sizes = _sizes(values, groups, groups.max() + 2)
            varies = ((np.abs(np.diff(values)) > 0) & (np.diff(groups) == 0)).any()
            if varies and sizes.max() > _UNLIKE * (least := sizes[sizes > 0].min()):
                found[name] = float(np.sqrt(sizes.max() * least))
    return found


def series_weights(values: np.ndarray, changes: np.ndarray, groups: np.ndarray, training: np.ndarray) -> np.ndarray:
    """For each row, so that every series counts alike in a squared error, and a constant one no more than that."""
    sizes = _sizes(np.hypot(changes, 0.02 * values)[training], groups[training], groups.max() + 2)
    largest = sizes.max() or 1
    sizes = np.where(sizes > 0, sizes, largest)
    return (np.sqrt(largest * sizes.min()) / sizes[groups]) ** 2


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
    spread = ops.sqrt(ops.var(values, 1, keepdims=True) + least + np.where(is_relative, 1e-9, 0.3 * usual) ** 2)
    changes = values - values[:, -1:]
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
    return linear.ridge(given * sizes, wanted * sizes, linear.two_stretches(len(rows)))[0]


def around(model: Callable[[tuple[int, ...]], Network], data: Problem, settings: Mapping[str, Any]) -> Network:
    """`model` makes a network for a shape."""
    features, terms, unit = _views(raw := Input(data.x.shape[1:]), data)
    y = model(features.shape)(features)
    if terms is None:
        return Graph(raw, y, **settings)
    weights = _linear_path(data, settings)
    return Graph(raw, terms @ Parameter(weights.shape, weights, learned=False) + unit * y, **settings)
