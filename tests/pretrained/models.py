"""Tiny encoders with random weights, in the files of published ones."""

import json
import string

import numpy as np
import safetensors.numpy

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *string.ascii_lowercase,
    *(f"##{c}" for c in string.ascii_lowercase),
]
WORDS += ["good", "bad", "the", "query", ":", "好"]
TEXTS = ["", " ", "the good", "Bad CAFÉ 好好", "a [SEP] b [PAD]", "привет", "the bad " * 7, "zebra quiz", "good " * 200]


def write_json(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents))


def write_bert(folder, width=64, **config):
    """Without transformers, and with only a vocab.txt for its tokenizer."""
    rng, layer = np.random.default_rng(0), "encoder.layer.0"
    shapes = {
        f"embeddings.{name}_embeddings": (size, width)
        for name, size in (("word", len(WORDS)), ("position", 40), ("token_type", 2))
    }
    weights = {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
    for name in (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    ):
        weights |= {
            f"{layer}.{name}.weight": rng.normal(0, 0.1, (width, width)),
            f"{layer}.{name}.bias": rng.normal(0, 0.1, width),
        }
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights |= {
            f"{name}.LayerNorm.gamma": rng.normal(1, 0.1, width),
            f"{name}.LayerNorm.beta": rng.normal(0, 0.1, width),
        }
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 40, "hidden_size": width, "intermediate_size": width}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "hidden_act": "gelu"}
    write_json(folder / "config.json", {"model_type": "bert", **sizes, **config})
    (folder / "vocab.txt").write_text("\n".join(WORDS), "utf-8")
    safetensors.numpy.save_file(
        {key: each.astype(np.float32) for key, each in weights.items()}, folder / "model.safetensors"
    )
    return folder
