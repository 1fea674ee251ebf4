import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jitnet as jn
from tests.support import assert_same_state, blobs, small_classifier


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
