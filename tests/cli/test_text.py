"""Columns of free text in a table."""

import itertools
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jitnet as jn
from jitnet.engine.linker import call_once
from jitnet.kernels.text import Sparse, descend
from jitnet.runs.tables.ngrams import Vocabulary
from jitnet.sklearn import JitnetTableClassifier
from tests.cli.support import jitnet, metrics, predictions, write
from tests.pretrained.models import write_bert
from tests.support import assert_close

LATIN = ["box", "it", "came", "late", "the", "quite", "my", "week", "handle", "and", "is", "this"], "bad", "good", " "
CHINESE = ["盒子", "今天", "到了", "我的", "这个", "把手", "一周", "东西", "快递", "包装"], "很差", "很好", ""


def reviews(count=240, seed=0, language=LATIN):
    """The verdict follows from one word, and the refund from that and the price."""
    (filler, bad, good, space), rng, rows = language, np.random.default_rng(seed), []
    for _ in range(count):
        is_bad, price = rng.random() < 0.5, int(rng.integers(10, 99))
        words = rng.permutation([*rng.choice(filler, 6), bad if is_bad else good])
        rows.append([price, space.join(words), "returned" if is_bad else "kept", price * is_bad])
    return [["price", "body", "verdict", "refund"], *rows]


def train(*arguments, target="verdict", data="reviews.csv", **options):
    other = {"verdict": ["--drop", "refund"], "refund": ["--drop", "verdict"]}.get(target, [])
    return jitnet("train", "--data", data, "--target", target, *other, "--out", "run", *arguments, **options)


@pytest.mark.parametrize("language", [LATIN, CHINESE], ids=["Latin", "Chinese"])
def test_text_is_learned_and_one_file_predicts_from_it(language):
    write("reviews.csv", reviews(language=language))
    assert "Text: body" in train("--quick").stderr
    assert metrics("run")["validation"]["accuracy"] == 1
    shutil.move("run/model.safetensors", "model"), shutil.rmtree("run")
    new = reviews(30, 1, language)
    write("new.csv", [*new, [50, "", "", ""], [50, "🙂", "", ""], [50, "12", "", ""]])
    for precision in ("full", "int8"):
        predicted = [row["prediction"] for row in predictions("model", "new.csv", "--precision", precision)]
        assert predicted[:30] == [row[2] for row in new[1:]]
        assert len(predicted) == 33
    assert json.loads(jitnet("evaluate", "model", "new.csv", "--json", "--precision", "int8").stdout)["accuracy"] == 1
    assert "free text in 'body'" in jitnet("export", "model", "model.onnx", code=1).stderr


def test_text_works_together_with_the_other_columns_and_a_run_resumes():
    write("reviews.csv", reviews())
    train("--folds", 2, "--epochs", 40, target="refund")
    assert metrics("run")["validation"]["r2"] > metrics("run")["linear"]["r2"] + 0.05  # which has no product of the two
    before = Path("run/model.safetensors").read_bytes()
    jitnet("train", "--resume", "--out", "run")
    assert Path("run/model.safetensors").read_bytes() == before
    assert "lacks what was learned" in jitnet("predict", "run/checkpoint.safetensors", "reviews.csv", code=1).stderr


def test_text_that_only_tells_rows_apart_earns_no_score():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(500, size=8)) for _ in range(400)]
    write("noise.csv", [["note", "label"], *zip(texts, rng.choice(["a", "b"], 400), strict=True)])
    train("--folds", 3, "--epochs", 5, data="noise.csv", target="label")
    assert metrics("run")["validation"]["accuracy"] < 0.6


def test_later_rows_are_scored_without_what_they_themselves_show():
    rows = reviews(300)[1:]
    for row in rows[240:]:  # the last fifth has words of its own
        row[1] = row[1].replace("bad", "xyzzy").replace("good", "qwfpj")
    days = np.datetime64("2024-01-01") + np.arange(300)
    write("dated.csv", [["day", "body", "label"], *([day, *row[1:3]] for day, row in zip(days, rows, strict=True))])
    train("--folds", 2, "--epochs", 10, data="dated.csv", target="label")
    assert metrics("run")["validation"]["accuracy"] < 0.75
    assert jn.load_predictor("run").evaluate("dated.csv")["accuracy"] > 0.95


def test_a_pretrained_encoder_goes_into_the_model_file(tmp_path):
    pytest.importorskip("tokenizers")
    write("reviews.csv", reviews())
    train("--quick", "--text-encoder", write_bert(tmp_path / "bert"))
    shutil.rmtree("bert")
    predictor = jn.load_predictor("run")
    assert predictor.evaluate(write("new.csv", reviews(30, 1)))["accuracy"] == 1
    predictor.net.save("small", precision="int8")
    assert Path("small").stat().st_size < 0.6 * Path("run/model.safetensors").stat().st_size
    assert jn.load_predictor("small", precision="int8").evaluate("new.csv")["accuracy"] == 1
    assert "--text" in train("--overwrite", "--drop", "body", "--text-encoder", "a/b", code=1).stderr


def test_the_estimators_read_text():
    pandas, estimators = pytest.importorskip("pandas"), pytest.importorskip("jitnet.sklearn")
    old, new = (pandas.DataFrame(rows[1:], columns=rows[0]) for rows in (reviews(), reviews(30, 1)))
    model = estimators.JitnetTableClassifier(quick=True).fit(old[["price", "body"]], old["verdict"])
    assert pickle.loads(pickle.dumps(model)).score(new[["price", "body"]], new["verdict"]) == 1


def test_ngrams_are_those_of_a_plain_count():
    texts = ["The cat, the  CAT", "", "नमस्ते दुनिया", "\uff43at the", "x"] * 2

    def counts(text):
        text = " ".join(text.lower().replace("\uff43at", "cat").split())
        words, spaced = text.replace(",", "").split(), f" {text} " if text else ""
        characters = [spaced[i : i + n] for n in range(1, 6) for i in range(len(spaced) - n + 1)]
        return characters, [*words, *map(" ".join, itertools.pairwise(words))]

    blocks = []
    for kind in zip(*map(counts, texts), strict=True):
        table = np.array([[grams.count(gram) for gram in sorted(set().union(*kind))] for grams in kind])
        block = (1 + np.log(table.clip(1))) * (table > 0) * (1 + np.log(11 / (1 + (table > 0).sum(0))))
        blocks.append(block / np.sqrt(2 * np.square(block).sum(1, keepdims=True)).clip(1e-9))
    dense = np.arange(20.0).reshape(10, 2) / 20
    expected, x = np.concatenate([dense, *blocks], 1), Vocabulary.of(texts, 1000).features(texts, dense)
    found = np.zeros_like(expected)
    found[np.arange(10).repeat(np.diff(x.starts)), x.columns] = x.values
    assert_close(found @ found.T, expected @ expected.T, 1e-6)  # which does not depend on the order of the columns


@pytest.mark.parametrize("is_hinge", [False, True])
def test_coordinate_descent_reaches_a_zero_gradient(is_hinge):
    rng = np.random.default_rng(0)
    dense = (rng.normal(size=(40, 9)) * (rng.random((40, 9)) < 0.5)).astype(np.float32)
    targets = np.sign(dense[:, :3] + 0.1).astype(np.float32)
    x = Sparse(np.r_[0, np.cumsum((dense != 0).sum(1))], dense.nonzero()[1].astype(np.int32), dense[dense != 0])
    duals, weights = np.zeros_like(targets), np.zeros((9, 3), np.float32)
    for _ in range(300):
        call_once(descend, x, rng.permutation(40), targets, is_hinge, 0.5, duals, np.zeros(3, np.float32), weights)
    errors = targets - dense @ weights
    assert_close(dense.T @ (errors * (errors * targets > 0) if is_hinge else errors), 0.5 * weights, 1e-3)


def test_text_with_only_one_group_to_train_on():
    frame = pd.DataFrame({"note": [f"this {('good', 'bad')[i % 2]} thing is number {i}" for i in range(40)]})
    model = JitnetTableClassifier(quick=True).fit(frame, np.arange(40) % 2, np.arange(40) // 20)
    assert model.predict(frame).shape == (40,)
