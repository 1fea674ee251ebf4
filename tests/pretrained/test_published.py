"""Encoders and ResNets beside transformers and sentence-transformers."""

import json

import numpy as np
import pytest

import jitnet as jn
from tests.pretrained.models import TEXTS, WORDS, write_bert
from tests.support import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*were cut")


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_a_classifier_has_the_same_logits(tmp_path, family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 80}
    sizes = {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 80} if family == "DistilBert" else sizes
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(WORDS), max_position_embeddings=130, pad_token_id=0, num_labels=3, initializer_range=0.2, **sizes
    )
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}, model_max_length=120)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    encoder = jn.load_encoder(tmp_path)
    for texts in (TEXTS, list(zip(TEXTS, TEXTS[::-1], strict=True))):
        given = tokenizer(
            texts, padding=True, truncation=True, return_tensors="pt", return_token_type_ids=family != "DistilBert"
        )
        expected = model(**given).logits.detach().numpy()
        assert_close(encoder.encode(texts), expected)
        assert_close(encoder.net.predict(encoder.tokenize(texts)), expected)
    assert encoder.labels == ["LABEL_0", "LABEL_1", "LABEL_2"]


def test_sentence_modules_and_prompts(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    pooling = modules.Pooling(64, ("cls", "max", "mean", "mean_sqrt_len_tokens"), include_prompt=False)
    parts = [modules.Transformer(str(write_bert(tmp_path / "bert")), max_seq_length=30), pooling]
    model = library.SentenceTransformer(
        modules=[*parts, modules.Dense(256, 20), modules.Normalize()], truncate_dim=12,
        prompts={"query": "query: ", "plain": "the "}, default_prompt_name="plain",
    )  # fmt: skip
    model.save(str(tmp_path / "saved"), create_model_card=False)
    encoder = jn.load_encoder(tmp_path / "saved")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "good bad "}):
        expected = model.encode(TEXTS, **options)
        assert_close(encoder.encode(TEXTS, **options), expected)
        assert_close(encoder.net.predict(encoder.tokenize(TEXTS, **options)), expected)
    (tmp_path / "saved/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    with pytest.raises(jn.ConversionError, match="the pooling 'lasttoken'"):
        jn.load_encoder(tmp_path / "saved")


def test_the_published_minilm():
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    try:
        encoder = jn.load_encoder(name)
    except jn.FileAccessError as error:
        pytest.skip(str(error))
    texts = [*TEXTS, "How do I change my address?", "今天天气很好", "A long text. " * 300]
    expected = library.SentenceTransformer(name).encode(texts, batch_size=1)
    np.testing.assert_allclose(encoder.encode(texts), expected, atol=1e-5)
    encoder.precision = "int8"
    cosines = (encoder.encode(texts) * expected).sum(1)
    assert cosines.mean() > 0.996
    assert cosines.min() > 0.99


@pytest.mark.parametrize(("make", "kind", "factor"), [(jn.resnet34, "basic", 1), (jn.resnet50, "bottleneck", 4)])
def test_deeper_resnets(make, kind, factor):
    torch.manual_seed(0)
    sizes = [factor * size for size in (64, 128, 256, 512)]
    config = transformers.ResNetConfig(layer_type=kind, hidden_sizes=sizes, depths=[3, 4, 6, 3], num_labels=7)
    model, net = transformers.ResNetForImageClassification(config).eval(), make(classes=7, input_shape=(32, 32, 3))
    theirs = {key: value for key, value in model.state_dict().items() if "num_batches" not in key}
    # Both list their layers in the same order, but for where each block's shortcut comes.
    own, keys = (
        [*sorted(each, key=lambda key: "downsample" in key or "shortcut" in key)] for each in (net.state_dict(), theirs)
    )
    net.load_state_dict({mine: theirs[key] for mine, key in zip(own, keys, strict=True)})
    x = torch.randn(1, 3, 32, 32)
    assert_close(net.predict(x.permute(0, 2, 3, 1).numpy()), model(x).logits.detach().numpy(), 1e-4)
