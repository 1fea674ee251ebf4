"""A data set as a reader returns it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Dataset:
    """Images as they are stored, their class indices, and the pixel value of white."""

    x: np.ndarray
    y: np.ndarray
    brightest: float
    test: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def classes(self) -> int:
        return int(max(self.y.max(), self.test[1].max() if self.test else 0)) + 1
