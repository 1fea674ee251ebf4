"""Learning from a score alone: `ask` for some weights, try each, and `tell` how well they did."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ShapeError, StateError
from jitnet.data import arrays
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, require_network
from jitnet.training.optim.base import OptimizerLike, as_optimizer
from jitnet.training.optim.built_in import SGD


class Search(ABC):
    """Draws candidates around the network's trainable weights, with deviation `sigma`. Higher scores are better."""

    def __init__(self, net: Network, optimizer: OptimizerLike, population: int, sigma: float, seed: int | None) -> None:
        self.net, self.optimizer = require_network(net), as_optimizer(optimizer)
        self.population = checks.integer("population", population, 2)
        self.sigma: Any = checks.positive("sigma", sigma)
        self._rng = np.random.default_rng([net.seed if seed is None else checks.integer("seed", seed, 0), 3])
        held = [each for each in internals_of(net).parameters.values() if each.trainable]
        if not held:
            raise StateError("The network has nothing to search: it has no parameters, or all are frozen.")
        self._cells = (
            np.concatenate([each.offset + np.arange(each.size) for each in held]) - internals_of(net).flat.offset
        )
        self._noise: np.ndarray | None = None
        self.optimizer._attach(net)

    def ask(self) -> np.ndarray:
        """A row of flat weights for each candidate. Asking again before `tell` replaces them."""
        if self._noise is None:
            self._center = internals_of(self.net).flat.values[self._cells]
        self._noise = self._draw()
        return (self._center + self.sigma * self._noise).astype(self.net.dtype)

    def use(self, weights: Any) -> Network:
        """Put one candidate into the network, and return that."""
        row = arrays.as_numbers("weights", weights)
        if row.shape != self._cells.shape:
            raise ShapeError(f"weights must be one row of those from ask, of {self._cells.shape}, got {row.shape}.")
        internals_of(self.net).flat.values[self._cells] = row
        internals_of(self.net).store.note_new_weights()
        return self.net

    def tell(self, scores: Any) -> None:
        """Take a score for each candidate, and leave the network with the new centre of the search."""
        if self._noise is None:
            raise StateError("tell needs candidates of its own: call ask first.")
        given = arrays.as_numbers("scores", scores).astype(float)
        if given.shape != (self.population,):
            raise ShapeError(f"scores must have shape ({self.population},), one for each candidate, got {given.shape}.")
        arrays.require_range("scores", given, -np.inf, np.inf, "numbers, with -inf for a failure")
        internals = internals_of(self.use(self._center))
        internals.flat.gradients[self._cells] = -self._ascent(self._noise, given)
        internals.store.note_unlisted_gradients()
        internals.note_gradients()
        self._noise = None
        self.optimizer.step(self.net)

    def _draw(self) -> np.ndarray:
        return self._rng.standard_normal((self.population, len(self._cells)), np.float32)

    @abstractmethod
    def _ascent(self, noise: np.ndarray, scores: np.ndarray) -> np.ndarray: ...


class EvolutionStrategy(Search):
    """Candidates come in mirrored pairs, and the ranks of their scores estimate a gradient for the optimizer."""

    def __init__(
        self, net: Network, optimizer: OptimizerLike | None = None, *, population: int = 64, sigma: float = 0.1,
        seed: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(net, optimizer or {"type": "adam", "lr": 0.03}, population, sigma, seed)
        if population % 2:
            raise ArgumentError(f"population must be even, since candidates come in pairs, got {population}.")

    def _draw(self) -> np.ndarray:
        half = self._rng.standard_normal((self.population // 2, len(self._cells)), np.float32)
        return np.concatenate([half, -half])

    def _ascent(self, noise: np.ndarray, scores: np.ndarray) -> np.ndarray:
        ranks = (
            sum(np.searchsorted(np.sort(scores), scores, side) for side in ("left", "right")) / (2 * len(scores)) - 0.5
        )
        return ranks @ noise / (self.population * self.sigma)


class CrossEntropyMethod(Search):
    """Moves towards the mean of the best `elite` share of the candidates: by default, all the way.

    Each weight's sigma becomes their distance from the old centre, but no less than `least_sigma`.
    """

    def __init__(
        self, net: Network, optimizer: OptimizerLike | None = None, *, population: int = 64, sigma: float = 0.5,
        elite: float = 0.2, least_sigma: float = 0.01, seed: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(net, optimizer or SGD(1.0), population, sigma, seed)
        self.elite = checks.number("elite", elite, above=0, below=1)
        self.least_sigma = checks.not_negative("least_sigma", least_sigma)

    def _ascent(self, noise: np.ndarray, scores: np.ndarray) -> np.ndarray:
        best = self.sigma * noise[np.argsort(-scores, kind="stable")[: max(1, round(self.elite * len(scores)))]]
        self.sigma = np.maximum(np.sqrt((best**2).mean(0)), self.least_sigma)
        return best.mean(0)
