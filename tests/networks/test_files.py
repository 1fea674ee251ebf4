import contextlib
import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jitnet as jn
from jitnet.storage.archive import read_tensors
from tests.support import assert_same_state, blobs, needs_torch, small_classifier


@pytest.fixture
def path(tmp_path):
    small_classifier().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def test_any_safetensors_reader_gets_the_state_dict(path):
    state, stored = small_classifier().state_dict(), safetensors.numpy.load_file(path)
    assert_same_state({key: stored[key] for key in state}, state)
    assert metadata_of(path)["format_version"] == "1"
    assert json.loads(metadata_of(path)["architecture"])["layers"][0]["units"] == 16


def test_everything_comes_back(path):
    twice = jn.Dense(5)
    inner = jn.Sequential([jn.Dense(4, activation=jn.ELU(0.3)), jn.BatchNorm()], (5,), name="inner", dtype="float64")
    net = jn.Sequential([twice, jn.Dropout(0.3), twice, inner, jn.Dense(3)], (5,), dtype="float64").freeze("inner.0")
    x, y = blobs()
    jn.Trainer(net, "binary_cross_entropy").fit(x, np.eye(3)[y], progress=False)
    net.save(path)
    loaded = jn.load(path)
    assert loaded.summary() == net.summary()
    assert loaded._description() == net._description()
    np.testing.assert_array_equal(loaded.predict_proba(x), net.predict_proba(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {"format_version": "2"}, "version 2.*Upgrade"),
        (lambda old: {"format": "pt"}, "not written by jitnet"),
        (lambda old: {"architecture": "{"}, "damaged"),
        (lambda old: {"architecture": '"relu"'}, "does not describe a network"),
        (lambda old: {"architecture": old["architecture"].replace('"units": 16', '"units": 15')}, "do not fit"),
        (lambda old: {"architecture": old["architecture"].replace("tanh", "tan")}, "no layer named 'tan'"),
    ],
)
def test_a_file_that_lies_is_refused(path, change, message):
    old = metadata_of(path)
    del old["checksum"]
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, old | change(old))
    with pytest.raises(jn.JitnetError, match=message):
        jn.load(path)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(jn.FileFormatError, match="damaged"):
        jn.load(path)


def test_a_changed_bit_is_noticed(path):
    contents = bytearray(path.read_bytes())
    contents[-9] ^= 1
    path.write_bytes(contents)
    with pytest.raises(jn.FileFormatError, match="not those that were saved"):
        jn.load(path)


def test_no_changed_bit_of_the_header_changes_the_model(path):
    contents, expected = path.read_bytes(), jn.load(path)
    for position in range(8 + int.from_bytes(contents[:8], "little")):
        path.write_bytes(contents[:position] + bytes([contents[position] ^ 1]) + contents[position + 1 :])
        with contextlib.suppress(jn.FileFormatError):
            loaded = jn.load(path)
            assert loaded._description() == expected._description(), contents[:position]
            assert_same_state(loaded.state_dict(), expected.state_dict())


def test_equal_models_are_equal_files(path):
    contents = path.read_bytes()
    for _ in range(5):
        small_classifier().save(path)
        assert path.read_bytes() == contents


def write_raw(path, dtype, arrays):
    header, start = {}, 0
    for key, array in arrays.items():
        header[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, start := start + array.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(map(bytes, arrays.values())))


def test_bfloat16_is_read_exactly_and_fp8_is_refused_by_name(path):
    net = jn.Sequential([jn.Dense(1)], 2)
    write_raw(path, "BF16", {"0.weight": np.array([[0x3FC0, 0xC049]], "<u2"), "0.bias": np.array([0x3C00], "<u2")})
    assert read_tensors(path)[0]["0.weight"].tolist() == [[1.5, -3.140625]]
    net.load_state_dict(path)
    assert net.predict([[2, 1]]) == 3 - 3.140625 + 2**-7
    write_raw(path, "F8_E4M3", {"0.weight": np.zeros((1, 2), "u1")})
    with pytest.raises(jn.FileFormatError, match=r"'0\.weight' as F8_E4M3"):
        net.load_state_dict(path)


@needs_torch
def test_bfloat16_tensors_are_taken():
    import torch

    net = jn.Sequential([jn.Dense(1, bias=False)], 1)
    net.load_state_dict({"0.weight": torch.tensor([[1.5]], dtype=torch.bfloat16)})
    assert net.predict([[2]]) == 3


def test_missing_files_and_folders(tmp_path):
    for action in (jn.load, small_classifier().save):
        with pytest.raises(FileNotFoundError, match="No such file") as caught:
            action(tmp_path / "absent" / "model")
        assert isinstance(caught.value, jn.JitnetError)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(jn.FileAccessError, match="No space"):
        small_classifier(seed=1).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
