"""A data set of arrays, as a reader returns it."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Dataset:
    """Samples as they are stored. If there are `classes`, y holds indices into them."""

    x: np.ndarray
    y: np.ndarray
    brightest: float | None = None  # the value of white, for images
    test: tuple[np.ndarray, np.ndarray] | None = None
    classes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # that each sample came from
    notes: list[str] = field(default_factory=list)
    levels: tuple[float, float] | None = None  # black and white, in image files of more than 8 bits
