"""The built-in data set.

"Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning
Repository, CC BY 4.0: its test part, in the copy that scikit-learn ships.
"""

from pathlib import Path

import numpy as np


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 images of shape (8, 8, 1) with values from 0 to 16, and the digit that each shows."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.uint8)
    return table[:, :-1].reshape(-1, 8, 8, 1).copy(), table[:, -1].astype(np.int64)
