"""What `jitnet train` does with a table, as scikit-learn estimators."""

import time
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jitnet.core.errors import DataError
from jitnet.core.threads import using_threads
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.reading import as_indices
from jitnet.data.tables.table import Table
from jitnet.runs.config import checked
from jitnet.runs.model import score_each
from jitnet.runs.predictor import Predictor
from jitnet.runs.run import train_in_memory
from jitnet.storage.files import PathLike


class _OnTables(BaseEstimator):
    """X is a data frame as it is, with text, dates and missing values; or an array.

    The arguments are the keys of a config of the same names. After `fit`, `validation_` holds the out-of-fold figures.
    """

    _task: ClassVar[str]

    def __init__(
        self, *, folds: int | None = None, quick: bool = False, time_limit: float | None = None,
        epochs: int | None = None, categorical: Any = (), drop: Any = (), class_weight: Any = None,
        random_state: Any = 0, threads: int | None = None, verbose: bool = False,
    ) -> None:  # fmt: skip
        self.folds, self.quick, self.time_limit, self.epochs = folds, quick, time_limit, epochs
        self.categorical, self.drop, self.class_weight = categorical, drop, class_weight
        self.random_state, self.threads, self.verbose = random_state, threads, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, name: str, groups: Any) -> None:
        began, table = time.monotonic(), replace(from_python(X), is_curated=True)
        self.n_features_in_ = len(table.columns)
        if hasattr(X, "columns"):
            self.feature_names_in_ = np.array(X.columns, object)
        settings = {
            key: _plain(value) for key, value in self.get_params().items() if key not in ("random_state", "verbose")
        }
        for key in ("categorical", "drop"):  # by name, so that -1 is X's last column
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
            trained, data = train_in_memory(table, config, began, self.verbose)
            self.validation_ = score_each(trained.parts(data))
        self.predictor_ = Predictor(trained.model)

    def _answers(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        with using_threads(self.threads):
            return self.predictor_._all_answers(X, {})

    def save(self, path: PathLike) -> None:
        """Write a model file for `jitnet predict`, `jitnet export` and `jn.load_predictor`."""
        check_is_fitted(self)
        self.predictor_.net.save(path)


def _plain(value: Any) -> Any:
    """A search gives NumPy's numbers."""
    return value.item() if isinstance(value, np.generic) else value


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
