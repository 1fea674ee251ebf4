"""Text encoders by themselves. `test_published.py` compares them with the libraries that publish them."""

import copy
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jitnet as jn
from jitnet.pretrained import encoder as module
from tests.cli.support import jitnet, write
from tests.pretrained.models import TEXTS, write_bert, write_json
from tests.support import assert_close, run_python

pytest.importorskip("tokenizers")
SHORT = TEXTS[:-1]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_bert(tmp_path / "model")


def test_packed_tokens_give_what_padded_ones_do(tmp_path, watched):
    with watched():
        encoder = jn.load_encoder(write_bert(tmp_path, width=76))  # whose heads are no whole vectors
        assert_close(encoder.encode(SHORT), encoder.net.predict(encoder.tokenize(SHORT)))


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_results_keep_their_order_over_many_batches(folder, precision, monkeypatch):
    encoder = jn.load_encoder(folder, precision=precision)
    alone = np.array([encoder.encode(text) for text in SHORT])
    monkeypatch.setattr(module, "_TOKENS_FOR_A_THREAD", 20)
    monkeypatch.setattr(module, "_TEXTS_AT_ONCE", 7)
    assert_close(encoder.encode(iter(SHORT * 5)), np.tile(alone, (5, 1)), 1e-30 if precision == "int8" else None)
    assert encoder.encode([]).shape == (0, 64)


def test_cut_texts_are_counted(folder):
    encoder = jn.load_encoder(folder)
    with pytest.warns(UserWarning, match="2 of 3 texts had more than the model's 40 tokens"):
        y = encoder.encode(["good " * 38, "good " * 39, "good " * 5000])
    assert_close(y[1:], y[[0, 0]])
    encoder.max_length = 10
    assert len(encoder.tokenize(["good " * 8])[0]) == 10
    with pytest.raises(jn.ArgumentError, match="at most 40"):
        encoder.max_length = 41


def fine_tune(encoder, **options):
    net = jn.Sequential([encoder.net, jn.Dense(2)], encoder.net.input_shape, seed=0)
    x, y = encoder.tokenize(["the good", "good a b", "the bad", "bad a b"] * 4), np.array([0, 0, 1, 1] * 4)
    jn.Trainer(net, optimizer=jn.Adam(0.01)).fit(x, y, batch_size=8, progress=False, **options)
    assert list(net.predict(x).argmax(1)) == list(y)
    return net


def test_fine_tuning_changes_what_encode_gives_and_is_saved(folder):
    encoder = jn.load_encoder(folder)
    before = encoder.encode(SHORT)
    fine_tune(encoder, epochs=10)
    after = encoder.encode(SHORT)
    assert np.abs(after - before).max() > 0.1
    assert_close(after, encoder.net.predict(encoder.tokenize(SHORT)))
    for precision, tolerance in (("full", 1e-6), ("int8", 0.03)):
        encoder.save("tuned", precision=precision)
        assert_close(jn.load_encoder("tuned").encode(SHORT), after, tolerance)
    assert_close(pickle.loads(pickle.dumps(encoder)).encode(SHORT), after)


def test_with_adapters_the_published_weights_get_no_gradient_and_no_state(folder):
    encoder = jn.load_encoder(folder)
    before, published = encoder.encode(SHORT), encoder.net.state_dict()
    assert_close(encoder.add_adapters(4).encode(SHORT), before)
    net = fine_tune(encoder, epochs=10, checkpoint="checkpoint")
    state, gradients = encoder.net.state_dict(), encoder.net.gradients()
    assert all(np.array_equal(state[key], value) and not gradients[key].any() for key, value in published.items())
    slots = [key for key in safetensors.numpy.load_file("checkpoint") if key.startswith("@slot0/encoder")]
    assert len(slots) == 6
    assert all("adapters" in key for key in slots)
    resumed = fine_tune(jn.load_encoder(folder).add_adapters(4), epochs=10, checkpoint="checkpoint", resume=True)
    assert_close(resumed.predict(x := encoder.tokenize(SHORT)), net.predict(x))
    encoder.save("tuned")
    loaded = jn.load_encoder("tuned")
    assert_close(loaded.encode(SHORT), encoder.net.predict(x))
    encoder.prompts["query"] = "query: "
    copied = copy.deepcopy(encoder)
    assert copied.prompts == encoder.prompts
    for each in (loaded, copied):
        assert each.net._description()["frozen"] == encoder.net._description()["frozen"]


def test_it_imports_no_pytorch(folder):
    code = "import sys, jitnet as jn; jn.load_encoder('model').encode('a'); print('torch' in sys.modules)"
    assert run_python(code) == "False"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mpnet"}, "the architecture 'mpnet'"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "geglu"}, "the activation 'geglu'"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({"architectures": ["BertForSequenceClassification"]}, "lack 'pooler.dense.weight'"),
        ({"num_hidden_layers": 2}, "lack 'encoder.layer.1"),
        ({"intermediate_size": 65}, "must have shape"),
    ],
)
def test_what_it_cannot_read_is_refused_by_name(tmp_path, config, named):
    with pytest.raises(jn.JitnetError, match=named):
        jn.load_encoder(write_bert(tmp_path, **config))


def test_a_newer_tokenizers_library_is_named_as_the_cause(folder, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(jn.MissingExtraError, match=r"below 1\.0, not 1\.0\.0"):
        jn.load_encoder(folder)


def test_missing_and_damaged_files(folder):
    with pytest.raises(jn.MissingFileError, match="needs its owner's name"):
        jn.load_encoder("no-such-folder")
    write_json(folder / "modules.json", [{"path": "../elsewhere", "type": "sentence_transformers.models.Transformer"}])
    with pytest.raises(jn.FileFormatError, match="not one of its folders"):
        jn.load_encoder(folder)
    (folder / "modules.json").write_text("[{")
    with pytest.raises(jn.FileFormatError, match=r"modules\.json .* is not JSON"):
        jn.load_encoder(folder)
    (folder / "modules.json").unlink(), (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(jn.MissingFileError, match=r"reads no pytorch_model\.bin"):
        jn.load_encoder(folder)


@pytest.mark.parametrize("texts", [["a", None], ["a", float("nan")], [("a", "b", "c")], b"a", 3, ["\ud800"]])
def test_other_things_than_texts_are_refused(folder, texts):
    with pytest.raises(jn.JitnetError, match="texts"):
        jn.load_encoder(folder).encode(texts)


def test_embed_gives_a_row_for_each_line_or_cell(folder):
    texts = ["the good", "", "007", "bad, 好", "good " * 50]
    with pytest.warns(UserWarning, match="were cut"):
        expected = jn.load_encoder(folder).encode(texts)
    Path("lines.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    write("table.csv", [["id", "body"], *enumerate(texts)])
    assert "1 of 5 texts" in jitnet("embed", folder, "lines.txt", "-o", "out.npy").stderr
    assert_close(np.load("out.npy"), expected)
    jitnet("embed", folder, "table.csv", "--column", "body", "-o", "out.csv", "--precision", "int8")
    assert_close(np.loadtxt("out.csv", delimiter=",", skiprows=1), expected, 0.03)
    assert "--column" in jitnet("embed", folder, "table.csv", "-o", "out.npy", code=1).stderr
    assert "would be lost" in jitnet("embed", folder, "table.csv", "--column", 1, "-o", "table.csv", code=2).stderr
    Path("lines.txt").write_bytes("café".encode("cp1252"))
    assert "--encoding" in jitnet("embed", folder, "lines.txt", "-o", "out.npy", code=1).stderr
    assert np.load("out.npy").shape == (5, 64)
    assert "not a regular file" in jitnet("embed", folder, os.devnull, "-o", "out.npy", code=1).stderr
    assert (
        "not valid Unicode"
        in jitnet(
            "embed", folder, "table.csv", "--column", "body", "--prompt", "\udce9", "-o", "out.npy", code=1
        ).stderr
    )
    Path("table.csv").write_text("body\ngood\n\nbad\n")
    assert "without a row: 1" in jitnet("embed", folder, "table.csv", "--column", "body", "-o", "out.npy").stderr
