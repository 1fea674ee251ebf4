"""Estimators with the arguments of scikit-learn's MLP, and `dropout`, `class_weight` and `threads`.

Those for data frames are in `interop/table_estimators.py`.
"""

import numbers
import warnings
from typing import Any, ClassVar, Self

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, DataError
from jitnet.core.extras import require
from jitnet.core.threads import using_threads
from jitnet.layers.dropout import Dropout
from jitnet.layers.linear import Dense
from jitnet.networks.internals import internals_of
from jitnet.networks.sequential import Sequential
from jitnet.training.losses.base import Loss
from jitnet.training.optim.base import Optimizer
from jitnet.training.optim.built_in import SGD, Adam
from jitnet.training.trainer import Trainer

require("sklearn", "sklearn", "jitnet.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.exceptions import ConvergenceWarning  # noqa: E402
from sklearn.preprocessing import LabelBinarizer  # noqa: E402
from sklearn.utils import check_array, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.class_weight import compute_class_weight  # noqa: E402
from sklearn.utils.metaestimators import available_if  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, unique_labels  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

from jitnet.interop.sklearn.solvers import Patience, minimize  # noqa: E402
from jitnet.interop.sklearn.tables import JitnetTableClassifier, JitnetTableRegressor  # noqa: E402

__all__ = ["JitnetClassifier", "JitnetRegressor", "JitnetTableClassifier", "JitnetTableRegressor"]

_USUAL_BATCH = 200
_FLOATS = [np.float64, np.float32]


class _Perceptron(BaseEstimator):
    """Training is in float32, except with L-BFGS or on up to 200 samples. Prediction is in float64."""

    _score_name: ClassVar[str]

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: int = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        class_weight: Any = None,
        threads: int | None = None,
        loss: str | None = None,
    ) -> None:
        for name, value in locals().copy().items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, sample_weight, goes_on=self.warm_start and hasattr(self, "network_"))

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, goes_on: bool, is_partial: bool = False, classes: Any = None
    ) -> Self:
        if is_partial and self.early_stopping:
            raise ArgumentError("partial_fit cannot go with early_stopping.")
        X, y = validate_data(self, X, y, accept_sparse="csr", multi_output=True, dtype=_FLOATS, reset=not goes_on)
        X, y = _dense(X), _dense(y)
        if not (goes_on and is_partial):
            self._class_totals: Any = 0  # of the sample weights, in all the calls of `partial_fit` so far
        self._emphasis = 1.0  # of these samples, against the mean class weight of all those
        targets, weights, outputs, loss = self._targets(y, _checked_weights(sample_weight, len(X)), goes_on, classes)
        # scikit-learn sums the loss over the outputs, and halves a squared error.
        factor = 1 if loss == "cross_entropy" else outputs / (2 if loss == "mse" else 1)
        batch = min(
            len(X), _USUAL_BATCH if self.batch_size == "auto" else checks.integer("batch_size", self.batch_size)
        )
        decay = checks.number("alpha", self.alpha, minimum=0) / (batch * (1 if weights is None else weights.mean()))
        if not goes_on:
            self.loss_curve_, self.n_iter_, self.t_, self.n_outputs_ = list[float](), 0, 0, outputs
        if not (goes_on and is_partial):
            net = self._trainer.net if goes_on else self._network(X, outputs)
            metrics = [self._score_name] if self.early_stopping else []
            self._trainer: Trainer = Trainer(net, loss, self._optimizer(), loss_weights=[factor], metrics=metrics)
        self._trainer.optimizer.weight_decay = decay * self._emphasis
        self._trainer._objective.loss_weights[0] = factor * self._emphasis
        with using_threads(self.threads):
            if self.solver == "lbfgs":
                self._minimize(self._trainer.loss, factor, decay * batch / len(X), X, targets, weights)
            else:
                self._descend(X, targets, weights, batch, 1 if loss == "cross_entropy" else outputs, is_partial)
        self.network_ = self._trainer.net.astype("float64")
        internals_of(self.network_).links = [self._trainer.loss._link]
        arrays = list(self.network_.state_dict().values())
        self.coefs_, self.intercepts_ = [weight.T for weight in arrays[::2]], arrays[1::2]
        self.n_layers_ = len(self.coefs_) + 1
        return self

    def _targets(self, y: np.ndarray, weights: Any, goes_on: bool, classes: Any) -> tuple[np.ndarray, Any, int, str]:
        """The targets and their weights as jitnet takes them, the number of outputs, and the loss."""
        raise NotImplementedError

    def _network(self, X: np.ndarray, outputs: int) -> Sequential:
        sizes, layers = self.hidden_layer_sizes, list[Any]()
        for units in [sizes] if isinstance(sizes, numbers.Integral) else sizes:
            layers += [
                Dense(checks.integer("Each of hidden_layer_sizes", units), activation=self.activation),
                Dropout(self.dropout),
            ]
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        is_exact = self.solver == "lbfgs" or len(X) <= _USUAL_BATCH
        return Sequential([*layers, Dense(outputs)], X.shape[1], seed=seed, dtype="float64" if is_exact else "float32")

    def _optimizer(self) -> Optimizer:
        checks.choice("learning_rate", self.learning_rate, ("constant", "invscaling", "adaptive"))
        if checks.choice("solver", self.solver, ("adam", "sgd", "lbfgs")) == "sgd":
            return SGD(
                self.learning_rate_init,
                self.momentum,
                nesterov=bool(self.nesterovs_momentum and self.momentum),
                decay_biases=False,
            )
        return Adam(self.learning_rate_init, (self.beta_1, self.beta_2), eps=self.epsilon, decay_biases=False)

    def _descend(
        self, X: np.ndarray, targets: np.ndarray, weights: Any, batch: int, divisor: int, is_partial: bool
    ) -> None:
        watched = f"val_{self._score_name}" if self.early_stopping else "loss"
        patience = Patience(self, watched, divisor, len(X))
        history = self._trainer.fit(
            X,
            targets,
            sample_weight=weights,
            epochs=1 if is_partial else checks.integer("max_iter", self.max_iter),
            batch_size=batch,
            shuffle=self.shuffle,
            validation=self.validation_fraction if self.early_stopping else None,
            progress=bool(self.verbose),
            callbacks=[patience],
        )
        self.loss_curve_ += [loss / divisor / self._emphasis for loss in history["loss"]]
        self.n_iter_, self.loss_ = len(history["loss"]), self.loss_curve_[-1]
        self.best_loss_ = None if self.early_stopping else min(self.loss_curve_)
        self.validation_scores_ = history[watched] if self.early_stopping else None
        self.best_validation_score_ = max(history[watched]) if self.early_stopping else None
        if not (is_partial or patience.has_converged):
            warnings.warn(
                f"Training had not converged after max_iter={self.max_iter} epochs.", ConvergenceWarning, stacklevel=4
            )

    def _minimize(self, loss: Loss, factor: float, decay: float, *data: Any) -> None:
        if self.dropout:
            raise ArgumentError('dropout cannot go with solver="lbfgs", which needs the same loss at each visit.')
        result = minimize(
            self._trainer.net,
            loss,
            factor,
            decay,
            data,
            {"maxiter": self.max_iter, "maxfun": self.max_fun, "gtol": self.tol},
        )
        self.n_iter_, self.loss_ = min(max(1, result.nit), self.max_iter), float(result.fun)
        if result.status == 1:
            warnings.warn(f"L-BFGS had not converged: {result.message}.", ConvergenceWarning, stacklevel=4)

    def _outputs(self, X: Any, as_probabilities: bool = False) -> np.ndarray:
        check_is_fitted(self)
        X = _dense(validate_data(self, X, accept_sparse="csr", dtype=_FLOATS, reset=False))
        with using_threads(self.threads):
            return self.network_.predict_proba(X) if as_probabilities else self.network_.predict(X)


def _checked_weights(given: Any, count: int) -> np.ndarray | None:
    if given is None:
        return None
    given = np.full(count, given) if isinstance(given, numbers.Real) or getattr(given, "ndim", None) == 0 else given
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,) or not weights.any():
        raise DataError(f"sample_weight must hold {count} weights that are not all zero, got shape {weights.shape}.")
    return weights


def _takes_steps(estimator: _Perceptron) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError('partial_fit cannot go with solver="lbfgs".')
    return True


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if hasattr(array, "toarray") else array


class JitnetClassifier(ClassifierMixin, _Perceptron):
    """Like `MLPClassifier`. `class_weight` is a mapping from labels, or "balanced"."""

    _score_name = "accuracy"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @available_if(_takes_steps)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch. The first call needs all the `classes`."""
        goes_on = hasattr(self, "network_")
        if classes is None and not goes_on:
            raise ArgumentError("classes must be passed on the first call to partial_fit.")
        if classes is not None and goes_on and not np.array_equal(unique_labels(classes), self.classes_):
            raise ArgumentError(f"classes={classes} is not the same as on the first call, {self.classes_}.")
        return self._fit(X, y, sample_weight, goes_on, True, classes)

    def _targets(self, y: np.ndarray, weights: Any, goes_on: bool, classes: Any) -> tuple[np.ndarray, Any, int, str]:
        checks.choice("loss", self.loss or "log_loss", ("log_loss",))
        check_classification_targets(y := column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y)
        if not goes_on:
            self.classes_, self._is_multilabel = unique_labels(y if classes is None else classes), y.ndim > 1
        if self._is_multilabel:
            if self.class_weight is not None:
                raise ArgumentError("class_weight needs one label for each sample.")
            self.out_activation_ = "logistic"
            return LabelBinarizer().fit_transform(y), weights, y.shape[1], "binary_cross_entropy"
        if not np.isin(y, self.classes_).all():
            raise DataError(f"y has classes that are not among {self.classes_}.")
        indices = np.searchsorted(self.classes_, y)
        is_binary = len(self.classes_) <= 2
        if self.class_weight is not None:
            weights = self._with_class_weights(indices, np.ones(len(y)) if weights is None else weights)
        self.out_activation_ = "logistic" if is_binary else "softmax"
        return (
            indices,
            weights,
            1 if is_binary else len(self.classes_),
            "binary_cross_entropy" if is_binary else "cross_entropy",
        )

    def _with_class_weights(self, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For `partial_fit`, "balanced" is over all the samples so far, among which a class may not have come yet."""
        totals = self._class_totals = self._class_totals + np.bincount(indices, weights, len(self.classes_))
        if isinstance(self.class_weight, str):
            checks.choice("class_weight", self.class_weight, ("balanced",))
            table = totals.sum() / np.count_nonzero(totals) / np.where(totals == 0, np.inf, totals)
        else:
            table = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        weighted = table[indices] * weights
        if weighted.any():
            self._emphasis = np.average(table[indices], weights=weights) / np.average(table, weights=totals)
        return weighted

    def predict_proba(self, X: Any) -> np.ndarray:
        shares = self._outputs(X, as_probabilities=True)
        if self._is_multilabel or shares.shape[1] > 1:
            return shares
        return np.c_[1 - shares, shares] if len(self.classes_) == 2 else np.ones_like(shares)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        shares = self.predict_proba(X)
        return (shares > 0.5).astype(int) if self._is_multilabel else self.classes_[shares.argmax(1)]


class JitnetRegressor(RegressorMixin, _Perceptron):
    """Like `MLPRegressor`. `loss` is "squared_error" or "poisson"."""

    _score_name = "r2"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @available_if(_takes_steps)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch."""
        return self._fit(X, y, sample_weight, hasattr(self, "network_"), True)

    def _targets(self, y: np.ndarray, weights: Any, goes_on: bool, classes: Any) -> tuple[np.ndarray, Any, int, str]:
        if self.class_weight is not None:
            raise ArgumentError("class_weight is for classifiers. Pass sample_weight to fit.")
        is_poisson = checks.choice("loss", self.loss or "squared_error", ("squared_error", "poisson")) == "poisson"
        if is_poisson and self.early_stopping:
            raise ArgumentError('early_stopping cannot go with loss="poisson".')
        self.out_activation_, targets = "exp" if is_poisson else "identity", y.astype(np.float64).reshape(len(y), -1)
        return targets, weights, targets.shape[1], "poisson" if is_poisson else "mse"

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        outputs = np.exp(outputs) if self.out_activation_ == "exp" else outputs
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs
