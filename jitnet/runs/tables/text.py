"""Columns of free text. Each gets a linear model of the target, whose scores the table's network takes as numbers.

The training rows get their scores from models that have not seen them. So the network learns how far the scores can be
trusted on new rows.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jitnet.core.errors import ArgumentError, FileFormatError
from jitnet.core.threads import get_threads
from jitnet.data import splits
from jitnet.data.tables import cells
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.table import Table
from jitnet.engine.linker import call_once
from jitnet.kernels.text import Sparse, descend, score_rows
from jitnet.networks.internals import Attachments
from jitnet.pretrained.encoder import Encoder, from_arrays, load_encoder, progress_bar
from jitnet.runs.config.schema import Config
from jitnet.runs.tables.ngrams import Vocabulary, expected_ngrams
from jitnet.runs.tables.split import TableSplit

_MOST_NGRAMS, _MOST_WEIGHTS = 200_000, 4_000_000  # of one column
_MOST_ENTRIES = 40_000_000  # among the features of the rows that are fitted on; a larger table gives a sample
_FOLDS, _PASSES = 5, 10
_PENALTIES = {True: 0.5, False: 1.0}  # for classes, and for values
_EMBEDDING_LENGTH = 1.5  # beside the n-grams' 1
_ROWS_AT_ONCE = 8192
_ENCODER = "encoder/"


def score_count(classes: int) -> int:
    """One for each class, unless there are just two. For values, one for the value and one for its rank."""
    return 2 if not classes else 1 if classes == 2 else classes


class _ColumnModel(NamedTuple):
    """Its features are a constant 1, any encoder's `(embedding − center) × factor`, and the n-grams."""

    hashes: np.ndarray
    idf: np.ndarray
    center: np.ndarray
    factor: np.ndarray
    weight: np.ndarray  # (features, scores)

    def features(self, texts: np.ndarray, embeddings: np.ndarray) -> Sparse:
        dense = np.c_[np.ones(len(texts)), (embeddings - self.center) * self.factor]
        return Vocabulary(self.hashes, self.idf).features(texts, dense)

    def scores(self, texts: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        scores = np.empty((len(texts), self.weight.shape[1]), np.float32)
        for part in (slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(texts), _ROWS_AT_ONCE)):
            x = self.features(texts[part], embeddings[part])
            scores[part] = _scores(x, np.arange(len(x.starts) - 1), self.weight)
        return scores


def _scores(x: Sparse, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    scores = np.empty((len(rows), weight.shape[1]), np.float32)
    call_once(score_rows, x, rows, weight, scores)
    return scores


def _texts_in(table: Table, name: str, missing: tuple[str, ...]) -> np.ndarray:
    return np.array(["" if cells.is_missing(text, missing) else text for text in table[name].text_of_each()], object)


def _embedded(encoder: Encoder | None, texts: np.ndarray) -> tuple[np.ndarray, int]:
    """The embeddings, of no values without an encoder; and how many different texts were cut."""
    if encoder is None:
        return np.zeros((len(texts), 0), np.float32), 0
    distinct, inverse = np.unique(texts, return_inverse=True)
    parts = []
    with progress_bar(len(distinct)) as advance:
        for part in encoder._in_batches(distinct.tolist(), encoder._prompt()):
            parts.append(part)
            advance(len(part[0]))
    return np.concatenate([rows for rows, _ in parts])[inverse], sum(cut for _, cut in parts)


class TextScores:
    """The scores for new rows, from the arrays that `fit_text` made."""

    def __init__(self, inputs: TableInputs, arrays: Mapping[str, np.ndarray], precision: str) -> None:
        of_encoder = {key.removeprefix(_ENCODER): each for key, each in arrays.items() if key.startswith(_ENCODER)}
        self._inputs, self._encoder = inputs, from_arrays(of_encoder, precision) if of_encoder else None
        self._models, width = [], self._encoder.width if self._encoder else 0
        for index, text in enumerate(inputs.texts):
            keys = [f"text.{index}.{name}" for name in _ColumnModel._fields]
            if not all(key in arrays for key in keys):
                raise FileFormatError(f"it lacks what was learned about the text in {text.column!r}")
            hashes, *others = (arrays[key] for key in keys)
            model = _ColumnModel(hashes, *(np.asarray(each, np.float32, "C") for each in others))
            count = hashes.size
            if [each.shape for each in model] != [(count,), (count,), (width,), (), (1 + width + count, text.scores)]:
                raise FileFormatError(f"what it has about the text in {text.column!r} does not fit together")
            self._models.append(model)

    def fill(self, x: np.ndarray, table: Table, missing: tuple[str, ...]) -> None:
        for model, text in zip(self._models, self._inputs.texts, strict=True):
            texts = _texts_in(table, text.column, self._inputs.missing + missing)
            x[:, self._inputs.places()[text.column]] = model.scores(texts, _embedded(self._encoder, texts)[0])


def fit_text(
    x: np.ndarray, table: Table, y: np.ndarray, inputs: TableInputs, chosen: TableSplit, config: Config
) -> tuple[Attachments, list[str]]:
    """Write the scores into x. Returns the arrays for `TextScores`, and notes for the user."""
    if config.text_encoder and not inputs.texts:
        raise ArgumentError(f"{table.source} has no column of free text for --text-encoder. Name one with --text.")
    encoder = load_encoder(config.text_encoder) if config.text_encoder else None
    arrays = Attachments({_ENCODER + key: each for key, each in encoder._as_arrays().items()} if encoder else {})
    notes = []
    for index, text in enumerate(inputs.texts):
        texts = _texts_in(table, text.column, inputs.missing)
        embeddings, cut = _embedded(encoder, texts)
        notes += [f"In {text.column!r}, {encoder._describe_cut(cut, len(set(texts)))}"] if encoder and cut else []
        model, x[:, inputs.places()[text.column]] = _fit_column(texts, embeddings, y, text.scores, chosen, config.seed)
        arrays |= {f"text.{index}.{name}": array for name, array in model._asdict().items()}
    return arrays, notes


def _targets(y: np.ndarray, count: int) -> np.ndarray:
    if y.ndim == 1:
        return np.where(y[:, None] == np.arange(count), 1, -1).astype(np.float32)
    values = y[:, 0].clip(*np.quantile(y, (0.005, 0.995)))  # or one outlier would be all that is learned
    _, inverse, uses = np.unique(y[:, 0], return_inverse=True, return_counts=True)
    both = np.c_[values / (np.abs(values).max() or 1), (np.cumsum(uses) - uses / 2)[inverse] / len(y)]
    return ((both - both.mean(0)) / np.where(both.std(0) > 0, both.std(0), 1)).astype(np.float32)


def _fit_column(
    texts: np.ndarray, embeddings: np.ndarray, y: np.ndarray, count: int, chosen: TableSplit, seed: int
) -> tuple[_ColumnModel, np.ndarray]:
    """The model of all the training rows, and each row's scores from one that has not seen it."""
    rng = splits.split_rng(seed)
    shuffled = rng.permutation(chosen.split[0])
    entries = np.cumsum(expected_ngrams(texts[shuffled]) + embeddings.shape[1] + count)
    rows = np.sort(shuffled[entries <= _MOST_ENTRIES])
    center = embeddings[rows].mean(0)
    spread = np.sqrt(np.square(embeddings[rows] - center).sum(1).mean())
    vocabulary = Vocabulary.of(texts[rows], min(_MOST_NGRAMS, _MOST_WEIGHTS // count))
    model = _ColumnModel(*vocabulary, center, np.array(_EMBEDDING_LENGTH / (spread or 1), np.float32), np.zeros(0))
    x, targets = model.features(texts[rows], embeddings[rows]), _targets(y[rows], count)

    def fitted(own: np.ndarray) -> np.ndarray:
        weight = np.zeros((1 + len(center) + len(vocabulary.hashes), count), np.float32)
        duals, steps, order = np.zeros_like(targets), np.zeros(count, np.float32), np.random.default_rng(seed)
        for _ in range(_PASSES):
            call_once(
                descend, x, order.permutation(own), targets, y.ndim == 1, _PENALTIES[y.ndim == 1], duals, steps, weight
            )
        return weight

    # The rows that score a table in time order must not shape any of the scores that are trained on, or their own.
    is_early = np.isin(rows, np.union1d(*chosen.backtest.split)) if chosen.backtest else np.ones(len(rows), bool)
    groups = chosen.groups if chosen.groups is not None and np.ptp(chosen.groups[rows]) else None
    folds = chosen.folds or splits.folds_of(rows, _FOLDS, rng, y if y.ndim == 1 else None, groups)
    in_fold = [np.isin(rows, fold) for fold in folds]
    with ThreadPoolExecutor(get_threads()) as pool:
        weight, *of_folds = pool.map(
            fitted, [np.arange(len(rows)), *(np.flatnonzero(is_early & ~own) for own in in_fold)]
        )
    # A fold's model has the mean of the other folds' targets, which would give away the mean of the fold's own.
    levels = np.array([_scores(x, np.arange(len(rows)), of_fold).mean(0) for of_fold in of_folds])
    scores = np.empty((len(texts), count), np.float32)
    for own, of_fold, level in zip(in_fold, of_folds, levels - levels.mean(0), strict=True):
        of_fold[0] -= level
        scores[rows[own]] = _scores(x, np.flatnonzero(own), of_fold)
    others = np.setdiff1d(np.arange(len(texts)), rows)
    unseen = model._replace(weight=np.mean(of_folds, 0) if chosen.backtest else weight)
    scores[others] = unseen.scores(texts[others], embeddings[others])

    mean = scores[rows].mean(0)
    size = np.float32((scores[rows] - mean).std() + 0.1)  # which leaves small the scores that say little
    weight[0] -= mean
    return model._replace(weight=weight / size), (scores - mean) / size
