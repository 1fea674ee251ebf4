"""The parts of scikit-learn's training that a `Trainer` lacks: its rules for slowing and stopping, and L-BFGS."""

import math
from typing import Any

import numpy as np

from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.callbacks import Callback, Run
from jitnet.training.losses.base import Loss

_SLOWEST_RATE = 1e-6


class Patience(Callback):
    """Follows the estimator's `tol`, `n_iter_no_change` and `learning_rate`, and keeps its count of samples `t_`."""

    def __init__(self, estimator: Any, watched: str, loss_divisor: int, samples: int) -> None:
        self._estimator, self._watched, self._divisor, self._samples = estimator, watched, loss_divisor, samples
        self._best, self._epochs_without_gain, self._best_weights, self.has_converged = -math.inf, 0, None, False

    def on_epoch_end(self, run: Run) -> None:
        estimator, optimizer, metric = self._estimator, run.trainer.optimizer, run.figures[self._watched]
        score = metric if estimator.early_stopping else -metric / self._divisor
        manner = estimator.solver == "sgd" and estimator.learning_rate
        self._epochs_without_gain = self._epochs_without_gain + 1 if score < self._best + estimator.tol else 0
        if score > self._best:
            self._best, self._best_weights = score, run.net.state_dict() if estimator.early_stopping else None  # type: ignore[assignment]
        estimator.t_ += self._samples
        if manner == "invscaling":
            optimizer.lr = estimator.learning_rate_init / (estimator.t_ + 1) ** estimator.power_t
        if self._epochs_without_gain > estimator.n_iter_no_change:
            if manner == "adaptive" and optimizer.lr > _SLOWEST_RATE:
                optimizer.lr, self._epochs_without_gain = optimizer.lr / 5, 0
            else:
                self.has_converged = True
                run.stop(f"{self._watched} has not improved by {estimator.tol:g}")

    def on_fit_end(self, run: Run) -> None:
        if self._best_weights:
            run.net.load_state_dict(self._best_weights)


def minimize(
    net: Network, loss: Loss, factor: float, decay: float, data: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Leave the network at the minimum of factor × loss + decay × Σ weight² / 2, and return SciPy's result."""
    from scipy import optimize

    x, y, sample_weight = data
    values, is_weight = internals_of(net).flat.values, np.zeros(internals_of(net).flat.size)
    for _, parameter in internals_of(net).parameters.items():
        is_weight[parameter.offset : parameter.offset + parameter.size] = parameter.is_weight

    def move_to(point: np.ndarray) -> None:
        values[:] = point
        internals_of(net).store.note_new_weights()

    def value_and_gradient(trial: np.ndarray) -> tuple[float, np.ndarray]:
        move_to(trial)
        value, gradient = loss.value_and_grad(net.forward(x), y, sample_weight)
        net.backward(factor * gradient)
        pull = decay * is_weight * trial
        return factor * value + (pull * trial).sum() / 2, internals_of(net).flat.gradients + pull

    result = optimize.minimize(value_and_gradient, values.copy(), method="L-BFGS-B", jac=True, options=options)
    move_to(result.x)
    return result
