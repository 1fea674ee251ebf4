"""The network that `jitnet train` chooses for a table.

A number goes in as itself and as a few learned functions of itself. The models of successive folds take turns between
two kinds of those: piecewise linear ones, which can follow thresholds as trees do, and cosines, which stay smooth.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError
from jitnet.core.registry import suggest
from jitnet.data.tables.features import TableInputs
from jitnet.ir.nodes import Input, Node
from jitnet.layers.custom_parameter import Parameter
from jitnet.layers.dropout import Dropout
from jitnet.layers.embedding import Embedding
from jitnet.layers.linear import Dense
from jitnet.layers.module import Module
from jitnet.layers.preparing import OneHot
from jitnet.networks.graph import Graph
from jitnet.runs.problem import Problem

FOLDS = 6
_MOST_ONE_HOT, _EMBEDDING_SIZE = 48, 8
_ROWS_FOR_KNOTS = 20_000
_STEPS = 1000  # of each model, which a large table goes beyond


def defaults(data: Problem, given_epochs: int | None) -> dict[str, Any]:
    """The model and how to train it, by the table's size."""
    rows, width, target = len(data.split[0]), data.x.shape[1], data.recipe.target
    batch = 1024 if rows > 100_000 else min(256, max(32, 2 ** int(math.log2(rows / 16))))
    epochs = max(_STEPS * min(1, 200 / width) * batch / (0.8 * rows), min(20, 1.5e6 / rows, 2e4 / width), 3)
    epochs = min(100, int(epochs))
    haste = min(4, max(1, 300 * batch / (0.8 * rows) / (given_epochs or epochs)) ** 0.5)  # few steps must be longer
    chosen = {
        "model": {"type": "tabular", **_usual(rows, width)},
        "optimizer": {"type": "muon", "weight_decay": 0.05, "decay_biases": False, "ns_steps": 3}
        | {"adjust_lr_fn": "match_rms_adamw", "betas": [0.9, 0.95]},
        "lr": round(8e-3 * haste, 4),
        "epochs": epochs,
        "batch_size": batch,
    }
    if target.classifies:  # smoothing keeps a few confident mistakes from ending the training early
        shares = np.bincount(data.y[data.split[0]]) / rows
        smoothing = round(0.05 * len(shares) * float(shares[shares > 0].min()), 4)
        chosen["loss"] = {"type": "cross_entropy", "label_smoothing": smoothing}
    return chosen


def _usual(rows: int, width: int) -> dict[str, Any]:
    codes, pieces = min(3, 600 // width), max(4, min(64, 4096 // width))
    units = 64 if rows < 600 else 96 if rows < 6000 else 128
    return {"units": units, "depth": 3, "dropout": 0.05, "codes": codes, "pieces": pieces}


def model_options(kind: str, given: Any, usual: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a config's `model`, checked. All but `dropout` are counts."""
    options = {key: value for key, value in (given if isinstance(given, Mapping) else {}).items() if key != "type"}
    for key, value in options.items():
        if key not in usual:
            raise ArgumentTypeError(f"{kind} has no option {key!r}. {suggest(key, usual)}")
        if key == "dropout":
            checks.number(key, value, minimum=0, below=1)
        else:
            checks.integer(key, value, 0 if key == "codes" else 1)
    return {**usual, **options}


def hidden_layers(x: Node, options: Mapping[str, Any]) -> Node:
    for index in range(options["depth"]):
        x = Dense(options["units"], activation="silu", name=str(index))(x)
        x = Dropout(options["dropout"], name=f"dropout{index}")(x) if options["dropout"] else x
    return x


def _knots(values: np.ndarray, pieces: int) -> np.ndarray:
    """Quantiles in which no one value takes more than a piece, so that a mostly empty column still has its pieces."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > pieces:
        shares = np.cumsum(np.minimum((counts / len(values) + 1 / len(distinct)) / 2, 1 / pieces))
        found = np.searchsorted(shares / shares[-1], np.linspace(0, 1, pieces + 1) - 1e-9)
        distinct = np.unique(distinct[found])
    return np.pad(distinct, (0, pieces + 1 - len(distinct)), "edge")


def squashed(x: Node) -> Node:
    """Nearly x itself up to about 2, and never beyond ±3."""
    return x / ops.sqrt(1 + x * x / 9)


def fixed(values: np.ndarray) -> Parameter:
    return Parameter(values.shape, values, learned=False)


class _Pieces(Module):
    """Piecewise linear functions of each number. What is learned is each piece's rise, so neighbours move together."""

    def __init__(self, samples: np.ndarray, codes: int, pieces: int, rng: np.random.Generator) -> None:
        knots = np.array([_knots(column, pieces) for column in samples.T]).T
        widths = np.diff(knots, axis=0)
        self.starts, self.slopes = fixed(knots[:-1]), fixed((widths > 1e-6) / np.maximum(widths, 1e-6))
        self.shape = samples.shape[1], pieces + 1, codes
        self.rises = Parameter(self.shape, 0.0)
        self.tilts = fixed(rng.normal(0, 0.5, (samples.shape[1], 1, codes)))

    def forward(self, numbers: Node, scale: Node) -> Node:
        count, knots, codes = self.shape
        heights = ops.cumsum(self.rises, 1)
        heights = heights - ops.mean(heights, 1, keepdims=True) + self.tilts * np.linspace(-1, 1, knots)[:, None]
        heights = heights * scale[:, None, None]
        lines = ops.concatenate([heights[:, :-1], heights[:, 1:] - heights[:, :-1]], 2)
        place = ops.sum(ops.clip((numbers[:, None, :] - self.starts) * self.slopes, 0, 1), 1)
        piece = ops.minimum(ops.floor(place), knots - 2)
        line = ops.take(ops.reshape(lines, (count * (knots - 1), 2 * codes)), piece + np.arange(count) * (knots - 1), 0)
        return ops.reshape(line[..., :codes] + line[..., codes:] * (place - piece)[..., None], (-1, count * codes))


class _Cosines(Module):
    def __init__(self, count: int, codes: int, rng: np.random.Generator) -> None:
        self.width = count * codes
        self.frequencies = Parameter((codes, count), rng.normal(0, 0.7, (codes, count)))
        self.phases = Parameter((codes, count), rng.uniform(-math.pi, math.pi, (codes, count)))

    def forward(self, numbers: Node, scale: Node) -> Node:
        waves = ops.cos(squashed(numbers)[:, None, :] * self.frequencies + self.phases) * (scale / 2)
        return ops.reshape(waves, (-1, self.width))


class _Inputs(Module):
    """From the recipe's numbers, flags and codes to what the first dense layer takes."""

    def __init__(self, data: Problem, inputs: TableInputs, options: Mapping[str, Any], fold: int, seed: int) -> None:
        self.count, self.sizes = len(inputs.numbers), [len(each.values) for each in inputs.categories]
        self.codes: Module | None = None
        if self.count:
            self.scale, rng, codes = Parameter(self.count, 0.0), np.random.default_rng(seed), options["codes"]
            samples = data.x[data.split[0][:: 1 + len(data.split[0]) // _ROWS_FOR_KNOTS], : self.count]
            if codes:
                self.codes = (
                    _Cosines(self.count, codes, rng) if fold % 2 else _Pieces(samples, codes, options["pieces"], rng)
                )
        if large := [size + 1 for size in self.sizes if size > _MOST_ONE_HOT]:  # one more, for unseen values
            self.embedding = Embedding(sum(large), _EMBEDDING_SIZE, sparse=True, init=0.05)

    def forward(self, x: Node) -> Node:
        parts, first_code = [], x.shape[0] - len(self.sizes)
        if self.count:
            numbers, scale = x[:, : self.count], 1 + 6 * self.scale  # the factor lets it learn faster than the rest
            parts += [squashed(numbers) * scale, *([self.codes(numbers, scale)] if self.codes else [])]
        if first_code > self.count:
            parts.append(x[:, self.count : first_code])
        sizes, places = np.array(self.sizes), np.arange(first_code, x.shape[0])
        if (is_small := sizes <= _MOST_ONE_HOT).any():
            parts.append(OneHot(sizes[is_small].tolist(), name="one_hot")(x[:, places[is_small]]))
        if (large := sizes[~is_small]).size:
            codes = x[:, places[~is_small]]
            rows = ops.where((codes < 0) | (codes >= large), 0, codes + 1) + (np.cumsum(large + 1) - large - 1)
            parts.append(ops.reshape(self.embedding(rows), (-1, len(large) * _EMBEDDING_SIZE)))
        return ops.concatenate(parts, 1)


def network(given: Any, data: Problem, fold: int, settings: Mapping[str, Any]) -> Graph:
    inputs, target = data.recipe.inputs, data.recipe.target
    if not isinstance(inputs, TableInputs) or inputs.window:
        raise ArgumentError("tabular is for tables without --window.")
    options, x = model_options("tabular", given, _usual(len(data.split[0]), inputs.width)), Input((inputs.width,))
    h = hidden_layers(_Inputs(data, inputs, options, fold, settings["seed"])(x), options)
    return Graph(x, Dense(len(target.classes or target.center), name=str(options["depth"]))(h), **settings)
