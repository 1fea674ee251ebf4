"""The binary batches of CIFAR-10 and CIFAR-100."""

from pathlib import Path

import numpy as np

from jitnet.core.errors import FileFormatError
from jitnet.data.dataset import Dataset
from jitnet.storage.files import explained

_PIXELS = 3 * 32 * 32


def training_batches(folder: Path) -> list[Path]:
    return sorted(folder.glob("data_batch_*.bin")) or list(folder.glob("train.bin"))


def read_batches(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """A record is its label, in CIFAR-100 after a coarse one, and then the red, green and blue planes."""
    parts, labels = [], 1 if "batch" in paths[0].name else 2
    for path in paths:
        with explained("read", path):
            contents = np.fromfile(path, np.uint8)
        if not len(contents) or len(contents) % (labels + _PIXELS):
            raise FileFormatError(f"{path} should hold records of {labels + _PIXELS} bytes, but has {len(contents):,}.")
        parts.append(contents.reshape(-1, labels + _PIXELS))
    images = np.concatenate([part[:, labels:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) for part in parts])
    return np.ascontiguousarray(images), np.concatenate([part[:, labels - 1] for part in parts]).astype(np.int64)


def read_cifar_folder(folder: Path) -> Dataset:
    x, y = read_batches(training_batches(folder))
    tests = [*folder.glob("test_batch.bin"), *folder.glob("test.bin")]
    test, classes = read_batches(tests) if tests else None, []
    for path in (*folder.glob("batches.meta.txt"), *folder.glob("fine_label_names.txt")):
        with explained("read", path):
            classes = path.read_text("utf-8", "replace").split()
        if len(classes) <= (highest := max(y.max(), test[1].max() if test else 0)):
            raise FileFormatError(f"{path} names {len(classes)} classes, but there is a label {highest}.")
    return Dataset(x, y, 255.0, test, classes)
