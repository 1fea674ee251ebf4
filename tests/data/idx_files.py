import gzip

import numpy as np


def idx_bytes(array):
    code = {"|u1": 0x08, ">i2": 0x0B, ">f4": 0x0D}[array.dtype.str]
    return bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_folder(folder, name="{part}-{kind}-idx{rank}-ubyte.gz", pack=gzip.compress, parts=("train", "t10k")):
    """Images whose class is the row that is lit. Returns each part's (images, labels)."""
    folder.mkdir(exist_ok=True)
    rng, written = np.random.default_rng(0), {}
    for part in parts:
        labels = np.arange(120 if part == "train" else 30, dtype=np.uint8) % 3
        images = (rng.integers(60, size=(len(labels), 8, 9)) + 190 * np.eye(8)[labels][..., None]).astype(np.uint8)
        for kind, array in [("images", images), ("labels", labels)]:
            (folder / name.format(part=part, kind=kind, rank=array.ndim)).write_bytes(pack(idx_bytes(array)))
        written[part] = images[..., None], labels
    return written
