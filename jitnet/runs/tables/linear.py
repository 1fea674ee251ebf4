"""Linear models in NumPy: the second baseline, and the linear path of a forecast."""

import numpy as np

from jitnet.networks.probabilities import apply_link

_PENALTIES = 10.0 ** np.arange(-7, 2, 0.5)  # relative to the features' mean sum of squares
_LOGISTIC_STEPS = 100
_MOST_WORK = 1e10  # multiply-adds for a Gram matrix


def affordable(rows: np.ndarray, width: int, most: int = 20_000) -> np.ndarray:
    """Evenly chosen rows, few enough for these solvers."""
    count = min(len(rows), most, int(max(_MOST_WORK / width**2, (_MOST_WORK / width) ** 0.5)))
    return rows[np.linspace(0, len(rows) - 1, count).astype(np.int64)]


def two_stretches(count: int) -> np.ndarray:
    """A quarter of so many rows. Neighbours in time are alike, so single rows would make any penalty look needless."""
    return np.arange(count) * 8 // count % 4 == 3


class _Spectrum:
    """Solves (xᵀx + penalty) w = xᵀy for any penalty, through the smaller of the two Gram matrices."""

    def __init__(self, x: np.ndarray) -> None:
        self._x, self._is_wide = x, x.shape[1] > len(x)
        self._values, self._vectors = np.linalg.eigh(x @ x.T if self._is_wide else x.T @ x)
        self.mean = max(self._values.sum() / x.shape[1], 1e-30)

    def solve(self, y: np.ndarray, penalties: np.ndarray) -> list[np.ndarray]:
        turned = self._vectors.T @ (y if self._is_wide else self._x.T @ y)
        solved = [self._vectors @ (turned / (self._values.clip(0) + each)[:, None]) for each in penalties]
        return [self._x.T @ each for each in solved] if self._is_wide else solved


def ridge(x: np.ndarray, y: np.ndarray, is_late: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights for y of (rows, outputs), with no intercept; and the mean absolute error that their penalty gave.

    The penalty is that with which the other rows best predict the late ones.
    """
    x, y, best, error = x.astype(np.float64), y.astype(np.float64), len(_PENALTIES) // 2, np.inf
    if is_late.any() and not is_late.all():
        early, late_x, late_y = _Spectrum(x[~is_late]), x[is_late], y[is_late]
        errors = [np.abs(late_x @ w - late_y).mean() for w in early.solve(y[~is_late], early.mean * _PENALTIES)]
        best, error = int(np.argmin(errors)), min(errors)
    whole = _Spectrum(x)
    return whole.solve(y, whole.mean * _PENALTIES[best : best + 1])[0], float(error)


def logistic(x: np.ndarray, y: np.ndarray, classes: int) -> np.ndarray:
    """Weights for softmax with a unit L2 penalty. Each step minimises Böhning's quadratic bound, with momentum."""
    spectrum, wanted = _Spectrum(x := x.astype(np.float64)), y[:, None] == np.arange(classes)
    weights = ahead = np.zeros((x.shape[1], classes))
    for step in range(_LOGISTIC_STEPS):
        logits = x @ ahead
        (new,) = spectrum.solve(logits + 2 * (wanted - apply_link("softmax", logits)), np.array([2.0]))
        weights, ahead = new, new + step / (step + 3) * (new - weights)
    return weights
