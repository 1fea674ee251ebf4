"""What `jitnet train` does with a table, as scikit-learn estimators."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jitnet.core.errors import DataError
from jitnet.core.threads import using_threads
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.reading import as_indices
from jitnet.data.tables.table import Table
from jitnet.runs.config.schema import checked
from jitnet.runs.predict.examples import is_path
from jitnet.runs.predict.model import Model, score_each
from jitnet.runs.predict.predictor import Predictor
from jitnet.runs.run import train_in_memory
from jitnet.runs.tables.columns import without_stand_in_targets
from jitnet.storage.files import PathLike


class _OnTables(BaseEstimator):
    """X is a data frame as it is, with text, dates and missing values; or an array.

    The arguments are the keys of a config of the same names. After `fit`, `validation_` holds the out-of-fold metrics.
    """

    _task: ClassVar[str]

    def __init__(
        self, *, folds: int | None = None, quick: bool = False, time_limit: float | None = None,
        epochs: int | None = None, categorical: Any = (), drop: Any = (), class_weight: Any = None,
        random_state: Any = 0, threads: int | None = None, verbose: bool = False,
        split: str | None = None, target_scale: str | None = None, blend: bool | None = None,
        text: Any = (), text_encoder: Any = None,
    ) -> None:  # fmt: skip
        self.folds, self.quick, self.time_limit, self.epochs = folds, quick, time_limit, epochs
        self.categorical, self.drop, self.class_weight = categorical, drop, class_weight
        self.random_state, self.threads, self.verbose = random_state, threads, verbose
        self.split, self.target_scale, self.blend = split, target_scale, blend
        self.text, self.text_encoder = text, text_encoder

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, name: str, groups: Any) -> None:
        began = time.monotonic()
        table = replace(from_python(X if _has_names(X) else _as_array(X)), is_curated=True)
        if len(table) == 1:
            raise DataError("X has just 1 sample, which is too few to train on.")
        self.n_features_in_ = len(table.columns)
        self.__dict__.pop("feature_names_in_", None)
        if hasattr(X, "columns"):
            self.feature_names_in_ = np.array(X.columns, object)
        settings = {
            key: _plain(value) for key, value in self.get_params().items() if key not in ("random_state", "verbose")
        }
        for key in ("categorical", "drop", "text"):  # by name, so that -1 is X's last column
            settings[key] = [table[each].name for each in np.atleast_1d(np.array(settings[key], object))]
        kinds = zip(table.names, getattr(X, "dtypes", ()), strict=False)
        settings["categorical"] += [name for name, kind in kinds if str(kind) == "category"]
        table, settings["target"] = _with_column(table, name, y)
        if groups is not None:
            table, settings["group"] = _with_column(table, "group", column_or_1d(groups))
        is_seed = isinstance(self.random_state, int | np.integer)
        settings["seed"] = int(self.random_state if is_seed else check_random_state(self.random_state).randint(2**31))
        config = checked(settings | {"task": self._task}, {})
        with using_threads(self.threads):
            trained, data = train_in_memory(without_stand_in_targets(table, config), config, began, self.verbose)
            self.validation_ = score_each(trained.parts(data))
        # In float32, a row's last digits depend on the rows that it is predicted with.
        self.predictor_ = Predictor(Model(trained.model.net.astype("float64"), trained.model.recipe))

    def _answers(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = X if _has_names(X) else _as_array(X)
        inputs = self.predictor_._model.recipe.inputs
        assert isinstance(inputs, TableInputs)
        # Where columns go by position, a file may hold the target's too, but X may not.
        is_by_position = isinstance(X, np.ndarray) or (hasattr(X, "columns") and not inputs.has_header)
        if is_by_position and X.shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} features "
                "as input."
            )
        with using_threads(self.threads):
            return self.predictor_._all_answers(X, {})

    def save(self, path: PathLike) -> None:
        """Write a model file for `jitnet predict`, `jitnet export` and `jn.load_predictor`."""
        check_is_fitted(self)
        self.predictor_.net.save(path)


def _has_names(X: Any) -> bool:
    """Whether it is a data frame, a dict of columns, rows as dicts, or the paths of files."""
    if issparse(X):  # of which one kind is a dict
        return False
    first = X[0] if isinstance(X, list | tuple) and X else X
    return hasattr(X, "columns") or hasattr(X, "to_dict") or isinstance(first, Mapping | Iterator) or is_path(first)


def _as_array(X: Any) -> np.ndarray:
    """A list of rows keeps its numbers apart from its texts."""
    return check_array(
        X, dtype=object if isinstance(X, list | tuple) else None, ensure_all_finite=False, input_name="X"
    )


def _plain(value: Any) -> Any:
    """A search gives NumPy's numbers."""
    return value.item() if isinstance(value, np.generic) else str(value) if is_path(value) else value


def _with_column(table: Table, name: str, values: np.ndarray) -> tuple[Table, str]:
    if len(values) != len(table):
        raise DataError(f"X has {len(table)} rows, but {name} has {len(values)}.")
    while name in table.names:
        name += "'"
    columns = [*table.columns, *from_python({name: values}).columns]
    return replace(table, columns=columns), name


class JitnetTableClassifier(ClassifierMixin, _OnTables):
    _task = "classification"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows with one value in `groups` stay in one fold."""
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        if len(self.classes_) == 1:
            raise DataError(f"y has just one class, {self.classes_.tolist()[0]!r}, so there is nothing to learn.")
        self._fit(X, labels, str(getattr(y, "name", None) or "y"), groups)
        names = self.predictor_._model.recipe.target.classes
        codes = from_python({"y": self.classes_})["y"]
        self._order = as_indices(codes, names, ()).values
        if len(names) != len(self.classes_) or (self._order < 0).any():
            raise DataError(
                f"Of the labels {self.classes_.tolist()[:20]}, some are read as missing or as spellings of one class. "
                "Give them other names, or numbers."
            )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._answers(X)[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class JitnetTableRegressor(RegressorMixin, _OnTables):
    _task = "regression"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows with one value in `groups` stay in one fold."""
        self._fit(X, column_or_1d(y, warn=True), str(getattr(y, "name", None) or "y"), groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._answers(X)[:, 0]
