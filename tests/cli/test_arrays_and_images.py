"""From images and NumPy files to predictions."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jitnet as jn
from jitnet.data import sources
from tests.cli.support import jitnet, metrics, predictions
from tests.support import blobs


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path, **options)


def write_images(folder, count):
    """Class "top" is bright above and "left" on the left, in many sizes and kinds of file."""
    rng = np.random.default_rng(count)
    for index in range(count):
        pixels, name = rng.integers(60, size=(*rng.integers(12, 30, 2), 3), dtype=np.uint8), ["left", "top"][index % 2]
        (pixels if index % 2 else pixels.swapaxes(0, 1))[:6] += 190
        save(
            Path(folder, name, f"{index}.{['png', 'JPG', 'bmp'][index % 3]}"),
            pixels[..., 0] if index % 5 == 0 else pixels,
        )


def test_a_folder_of_images():
    write_images("photos/seg_train", 60)
    write_images("photos/test", 10)
    for junk in (
        "photos/seg_train/.DS_Store",
        "photos/seg_train/top/._1.png",
        "photos/seg_train/top/Thumbs.db",
        "photos/seg_train/.cache/0.png",
    ):
        Path(junk).parent.mkdir(exist_ok=True)
        Path(junk).write_text("no image")
    assert "Skipped 1 file" in jitnet("train", "--data", "photos", "--image-size", 16, "--epochs", 25).stderr
    assert (metrics("runs/photos")["rows"], metrics("runs/photos")["test"]["accuracy"]) == (60, 1)
    rows = predictions("runs/photos", "photos/test")
    assert (
        [row["prediction"] for row in rows]
        == [Path(row["file"]).parent.name for row in rows]
        == ["left"] * 5 + ["top"] * 5
    )
    assert predictions("runs/photos", "photos/test/top", rows[0]["file"]) == [*rows[5:], rows[0]]
    np.save("pixels.npy", np.zeros((1, 16, 16, 3), np.uint8))
    assert "one kind" in jitnet("predict", "runs/photos", "pixels.npy", rows[0]["file"], code=1).stderr
    with Image.open(rows[-1]["file"]) as image:
        assert jn.load_predictor("runs/photos").predict([rows[0]["file"], image]).tolist() == ["left", "top"]
    Path("photos/test/top/cut.png").write_bytes(Path("photos/test/left/0.png").read_bytes()[:80])
    assert "cut.png cannot be read as an image" in jitnet("evaluate", "runs/photos", "photos/test", code=1).stderr


def test_images_come_out_upright_on_white_and_in_eight_bits():
    pixels, turned = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10, Image.Exif()
    turned[0x0112] = 6  # to be turned a quarter clockwise
    save("set/a/plain.png", pixels)
    save("set/a/turned.png", np.rot90(pixels), exif=turned)
    save("set/a/wide.png", pixels.astype(np.uint16) * 257)
    save("set/b/clear.png", np.zeros((4, 6, 2), np.uint8))
    x, y, classes = jn.read_images("set")
    assert (x.dtype, y.tolist(), classes) == (np.uint8, [0, 0, 0, 1], ["a", "b"])
    np.testing.assert_array_equal(x[..., 0], [pixels, pixels, pixels, np.full((4, 6), 255)])


def test_cifar_batches():
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(30, 32, 32, 3), dtype=np.uint8), np.arange(30, dtype=np.uint8) % 2
    records = np.c_[y, x.transpose(0, 3, 1, 2).reshape(30, -1)]
    Path("cifar").mkdir()
    for name, part in zip(("data_batch_1", "data_batch_2", "test_batch"), np.split(records, 3), strict=True):
        part.tofile(f"cifar/{name}.bin")
    Path("cifar/batches.meta.txt").write_text("plane\ncar\n\n")
    data = sources.read_dataset("cifar")
    np.testing.assert_array_equal(np.r_[data.x, data.test[0]], x)
    jitnet("train", "--data", "cifar", "--epochs", 1)
    assert {row["prediction"] for row in predictions("runs/cifar", "cifar/test_batch.bin")} <= {"plane", "car"}
    assert json.loads(jitnet("evaluate", "runs/cifar", "cifar", "--json").stdout) == metrics("runs/cifar")["test"]


@pytest.mark.parametrize("form", ["npz", "compressed", "two files", "last column", "folder"])
def test_numpy_files(form):
    x, y = blobs()
    x, labels = 1000 + 50 * x, 5 * y + 1
    Path("arrays").mkdir()
    for path, array in {"arrays/x.npy": x, "arrays/y.npy": labels, "both.npy": np.c_[x, labels]}.items():
        np.save(path, array)
    (np.savez_compressed if form == "compressed" else np.savez)(
        "data.npz", X_train=x, y_train=labels, X_test=x[:9], y_test=labels[:9]
    )
    given = {
        "two files": ["arrays/x.npy", "--target", "arrays/y.npy"],
        "last column": ["both.npy", "--target", -1],
        "folder": ["arrays"],
    }
    jitnet("train", "--data", *given.get(form, ["data.npz"]), "--out", "run", "--epochs", 20)
    assert np.mean([int(row["prediction"]) for row in predictions("run", "arrays/x.npy")] == labels) > 0.95
    assert form != "last column" or predictions("run", "both.npy") == predictions("run", "arrays/x.npy")
    assert ("test" in metrics("run")) == (form not in given)


def test_sequences_with_several_values_to_predict():
    x = np.random.default_rng(0).normal(size=(300, 5, 2))
    np.savez("data.npz", x=x, y=100 + x.sum(1))
    assert "GRU" in jitnet("train", "--data", "data.npz", "--epochs", 20).stderr
    assert metrics("runs/data")["validation"]["r2"] > 0.9
    assert list(predictions("runs/data", "data.npz")[0]) == ["prediction", "prediction_1"]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_a_mapped_file_is_not_copied(dtype):
    np.savez("data.npz", x=np.ones((2000, 1000), dtype), y=np.arange(2000) % 2)
    data = sources.read_dataset("data.npz")
    trainer = jn.Trainer(jn.Sequential([jn.Dense(2)], 999))
    trainer.fit(data.x[:, 1:], data.y, progress=False)
    tracemalloc.start()
    trainer.fit(sources.read_dataset("data.npz").x[:, 1:], data.y, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_damaged_and_pickled_arrays_are_refused():
    np.savez("objects.npz", x=np.array([{}, {}]), y=[0, 1])
    assert "could run code" in jitnet("train", "--data", "objects.npz", code=1).stderr
    np.save("cut.npy", np.ones((50, 3)))
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:200])
    assert "do not hold an array of shape (50, 3)" in jitnet("train", "--data", "cut.npy", code=1).stderr


def test_finished_and_unfinished_runs_are_pointed_out():
    jitnet("train", "--epochs", 1, "--out", "run")
    assert "All epochs are done" in jitnet("train", "--resume", "--out", "run").stderr
    Path("run/model.safetensors").unlink()
    assert "not finished" in jitnet("predict", "run", "digits", code=1).stderr
