"""Damaged and lying files are refused, within a cap on memory and time."""

import gzip
import io
import json
import random
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import jitnet as jn
from jitnet.data.idx import read_idx
from jitnet.data.images import load_images
from jitnet.data.numpy_files import read_npy, read_npz
from jitnet.runs.config.schema import checked, read_settings
from jitnet.storage.archive import read_tensors
from tests.cli.support import NAMES, as_text, jitnet, sales, write
from tests.data.idx_files import idx_bytes
from tests.support import blobs, run_python, small_classifier

CAPPED = """
import json, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import jitnet as jn
from jitnet.data import idx, images, numpy_files
from jitnet.runs.config.schema import read_settings
readers = {
    ".safetensors": jn.load, ".yaml": read_settings, ".idx": idx.read_idx, ".npy": numpy_files.read_npy,
    ".npz": numpy_files.read_npz, ".ppm": lambda path: images.load_images([path], (8, 8, 3)),
}
said = {}
for path in Path().iterdir():
    try:
        readers[path.suffix](path)
    except jn.JitnetError as error:
        said[path.stem] = str(error)
print(json.dumps(said))
"""


def saved(writer, *arguments, **options):
    file = io.BytesIO()
    writer(file, *arguments, **options)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_files_that_claim_too_much(tmp_path):
    def model(layers, shape=(5,)):
        architecture = {"type": "sequential", "layers": layers, "input_shape": shape}
        metadata = {"format": "jitnet", "format_version": "1", "architecture": json.dumps(architecture)}
        return safetensors.numpy.save({"0.weight": np.zeros(5, np.float32)}, metadata)

    doubling = "relu"
    for _ in range(40):
        doubling = {"type": "sequential", "input_shape": [5], "layers": [doubling, {"reuse": "0"}]}
    bomb = "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
    )
    terabytes = bytes([0, 0, 8, 2]) + np.array([2**21] * 2, ">u4").tobytes()
    header = saved(
        np.lib.format.write_array_header_1_0, {"shape": (2**21, 2**21), "fortran_order": False, "descr": "<f4"}
    )
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header + bytes(1000))
    far_apart = {"type": "conv2d", "filters": 1, "kernel_size": 1, "padding": 10**9, "stride": 10**9}
    files = {
        "giant layer.safetensors": (model([{"type": "dense", "units": 10**8}]), "do not fit the architecture"),
        "giant output.safetensors": (model([{"type": "upsample", "scale": 10**6}], (5, 5, 1)), "A sample can have"),
        "giant padding.safetensors": (model([far_apart], (5, 5, 1)), "its padded input"),
        "doubling.safetensors": (model([doubling]), "10,000 layers"),
        "giant header.safetensors": ((2**50).to_bytes(8, "little") + b"{}", "damaged"),
        "bomb.yaml": (bomb.encode(), "aliases"),
        "circle.yaml": (b"model: &a [*a]", "cannot be read"),
        "long.yaml": (b"- 1\n" * 10**6, "1 MiB"),
        "code.yaml": (b"data: !!python/object/apply:os.mkdir [made]", "python/object"),
        "plain.idx": (terabytes + bytes(99), "holds only 99"),
        "packed.idx": (gzip.compress(terabytes) + gzip.compress(bytes(10**7)) * 500, "would take"),
        "array.npy": (header + bytes(99), "do not hold"),
        "arrays.npz": (packed.getvalue(), "do not hold"),
        "objects.npz": (saved(np.savez, x=np.array([print])), "could run code"),
        "image.ppm": (b"P6 100000 100000 255\n" + bytes(99), "exceeds limit"),
    }
    for name, (contents, _) in files.items():
        (tmp_path / name).write_bytes(contents)
    said = json.loads(run_python(CAPPED, cwd=tmp_path, OPENBLAS_NUM_THREADS="1"))
    for name, (_, message) in files.items():
        assert message in said[name.rpartition(".")[0]], name
    assert len(list(tmp_path.iterdir())) == len(files)


def damaged(contents, count):
    """Cut short, or with a few bytes changed, dropped or doubled; mostly near the ends, where headers are."""
    rng = random.Random(len(contents))
    for _ in range(count):
        changed = bytearray(contents)
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([1, -1]) * int(rng.random() ** 2 * len(changed)) % len(changed)
            changed[at : at + 1] = rng.choice(
                [b"", b"\0", b"\xff", b"9", b"-", rng.randbytes(1), changed[at : at + 1] * 2]
            )
        yield changed[: rng.randrange(len(changed))] if rng.random() < 0.2 else changed


def count_refusals(read, variants):
    """Any error but jitnet's own fails the test."""
    refused = 0
    for variant in variants:
        try:
            read(variant)
        except jn.JitnetError:
            refused += 1
    return refused


PIXELS = np.arange(108, dtype=np.uint8).reshape(6, 6, 3)
CONFIG = (
    b"data: a.csv\nepochs: 3\nlr: 1e-3\nmodel:\n  - &a {type: dense, units: 8}\n  - *a\nmissing: ['?', 2020-01-01]\n"
)
FILES = {
    "idx": (idx_bytes(PIXELS), read_idx),
    "idx.gz": (gzip.compress(idx_bytes(PIXELS), mtime=0), read_idx),
    "npy": (saved(np.save, PIXELS), lambda path: read_npy(path).tobytes()),
    "npz": (saved(np.savez, x=PIXELS), lambda path: [each.tobytes() for each in read_npz(path).values()]),
    "small.npz": (saved(np.savez_compressed, x=PIXELS), read_npz),
    "yaml": (CONFIG, lambda path: checked(read_settings(path), {})),
    **{
        kind: (saved(Image.fromarray(PIXELS).save, kind), lambda path: load_images([path], (4, 4, 3)))
        for kind in ("png", "jpeg", "gif", "tiff", "bmp", "webp")
    },
}


@pytest.mark.parametrize("kind", FILES)
def test_damaged_bytes(kind, tmp_path):
    (contents, read), path = FILES[kind], tmp_path / f"file.{kind}"
    assert count_refusals(lambda each: (path.write_bytes(each), read(path)), damaged(contents, 400)) > 50


def test_damaged_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jitnet("train", "--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", 1, "--out", "run")
    predictor, path = jn.load_predictor("run"), tmp_path / "new.csv"
    variants = damaged(as_text([NAMES, *sales(4)]).encode(), 40)
    assert count_refusals(lambda each: (path.write_bytes(each), predictor.predict(path)), variants) > 8


def lies(value):
    """Copies of a JSON value with one member, at any depth, left out or replaced."""
    yield from (None, -1, 10**12, 0.5, "x", [], {})
    if isinstance(value, dict):
        for key in value:
            yield {other: member for other, member in value.items() if other != key}
            yield from (value | {key: lie} for lie in lies(value[key]))
    elif isinstance(value, list):
        for index in range(min(len(value), 3)):
            yield from ([*value[:index], lie, *value[index + 1 :]] for lie in lies(value[index]))


def lying_copies(path, keys=None):
    arrays, metadata = read_tensors(path)
    del metadata["checksum"], metadata["header_checksum"]  # which would give every lie away
    for key in keys or sorted(metadata.keys() - {"format", "format_version"}):
        for lie in lies(json.loads(metadata[key])):
            path.write_bytes(safetensors.numpy.save(arrays, metadata | {key: json.dumps(lie)}))
            yield path


def test_a_model_that_lies(tmp_path):
    layers = [jn.Conv1D(2, 2, activation="relu"), jn.MaxPool1D(2), jn.Bidirectional(jn.GRU(2)), jn.Dense(2)]
    image = jn.Input((6, 1))
    jn.Graph(image, jn.Sequential(layers, (6, 1))(image)).save(path := tmp_path / "model.safetensors")
    assert count_refusals(lambda each: jn.load(each).predict(np.ones((1, 6, 1))), lying_copies(path)) > 200


def test_a_recipe_that_lies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jitnet(
        "train",
        "--data",
        write("data.csv", [NAMES, *sales()]),
        "--target",
        "grade",
        "--epochs",
        1,
        "--quick",
        "--out",
        "run",
    )
    rows = [dict(zip(NAMES, row, strict=True)) for row in sales(2)]
    copies = lying_copies(tmp_path / "run" / "model.safetensors", ["recipe"])
    assert count_refusals(lambda each: jn.load_predictor(each).predict(rows), copies) > 200


def test_a_checkpoint_that_lies(tmp_path, monkeypatch):
    class Interrupt(jn.Callback):
        at = 2

        def on_step_begin(self, run):
            if run.epoch == self.at and run.step % 3:
                raise KeyboardInterrupt

    def fit(path):
        trainer = jn.Trainer(small_classifier(), optimizer=jn.Adam(jn.OneCycle(0.1)))
        callbacks = [jn.EarlyStopping(), Interrupt()]
        trainer.fit(*blobs(), epochs=2, callbacks=callbacks, checkpoint=path, resume=True, progress=False)

    for name in ("_LEAST_SECONDS", "_SECONDS_FOR_EACH_SAVING"):
        monkeypatch.setattr(f"jitnet.training.checkpoint.{name}", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(path := tmp_path / "checkpoint")
    Interrupt.at = None
    monkeypatch.undo()
    assert count_refusals(fit, lying_copies(path, ["identity", "optimizer", "progress", "frozen", "links"])) > 200


def test_a_learner_that_lies(tmp_path):
    learner = jn.OnlineLearner(jn.Sequential([jn.GRU(2, return_sequences=True), jn.Dense(1)], (None, 1)), "mse", "adam")
    learner.step([1.0], [1.0])
    learner.save(path := tmp_path / "learner")
    copies = lying_copies(path, ["learner", "optimizer"])
    assert count_refusals(lambda each: jn.OnlineLearner.load(each).step([1.0], [1.0]), copies) > 100
