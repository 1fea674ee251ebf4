"""What every engine's neural ODE is solved with."""

from collections.abc import Callable
from typing import Any


def runge_kutta(slope: Callable[[Any], Any], y: Any, dt: float) -> Any:
    """One step of the classical method of order four."""
    k1 = slope(y)
    k2 = slope(y + dt / 2 * k1)
    k3 = slope(y + dt / 2 * k2)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))
