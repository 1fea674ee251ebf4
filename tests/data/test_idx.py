import gzip

import numpy as np
import pytest

import jitnet as jn
from jitnet.data.idx import read_idx_folder
from tests.data.idx_files import idx_bytes, write_folder

GOOD = idx_bytes(np.arange(6, dtype=np.uint8).reshape(2, 3))


@pytest.mark.parametrize("pack", [gzip.compress, bytes])
@pytest.mark.parametrize(
    "name",
    [
        "{part}-{kind}-idx{rank}-ubyte.gz",
        "{part}-{kind}-idx{rank}-ubyte",
        "{part}-{kind}.idx{rank}-ubyte",
        "kmnist-{part}-{kind}-idx{rank}-ubyte",
    ],
)
def test_folders_as_people_have_them(tmp_path, name, pack):
    written = write_folder(tmp_path, name, pack)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"what macOS leaves on other disks")
    data = read_idx_folder(tmp_path)
    for actual, expected in zip((data.x, data.y, *data.test), (*written["train"], *written["t10k"]), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [">i2", ">f4"])
def test_wider_types_are_big_endian(tmp_path, dtype):
    (tmp_path / "file").write_bytes(idx_bytes(np.array([-2, 300], dtype)))
    assert jn.read_idx(tmp_path / "file").tolist() == [-2, 300]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found", "not an IDX file"),
        (GOOD[:7], "inside its header"),
        (GOOD[:-1], "holds only 5"),
        (GOOD + b"\0", "holds more"),
        (GOOD[:4] + b"\xff" * 8, "holds only 0"),
        (gzip.compress(GOOD, mtime=0)[:-9], "incomplete gzip"),
    ],
)
def test_damaged_files_are_named(tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(jn.FileFormatError, match=message):
        jn.read_idx(tmp_path / "file")


def test_the_test_pair_is_optional_but_not_half_of_it(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").replace(tmp_path / "spare")
    with pytest.raises(FileNotFoundError, match="no file t10k-labels-idx1-ubyte"):
        read_idx_folder(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte.gz").unlink()
    assert read_idx_folder(tmp_path).test is None
    (tmp_path / "spare").replace(tmp_path / "train-labels-idx1-ubyte.gz")
    with pytest.raises(jn.FileFormatError, match="should hold 120 labels"):
        read_idx_folder(tmp_path)


def test_the_built_in_digits():
    x, y = jn.load_digits()
    assert (x.shape, x.max(), sorted(set(y))) == ((1797, 8, 8, 1), 16, list(range(10)))
