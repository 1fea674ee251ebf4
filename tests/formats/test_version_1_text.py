"""Files in int8, with an encoder and with the n-grams of a column open with the same results."""

import json

import numpy as np

import jitnet as jn
from tests.formats.make_version_1_text import FOLDER, ROWS, TEXTS


def test_an_encoder_and_a_table_with_text():
    expected = json.loads((FOLDER / "expected.json").read_text())
    embeddings = jn.load_encoder(FOLDER / "encoder.safetensors").encode(TEXTS[:-1])
    np.testing.assert_allclose(embeddings[:, :3], expected["encoder"], atol=1e-5)
    probabilities = jn.load_predictor(FOLDER / "table.safetensors").predict_proba(ROWS)
    np.testing.assert_allclose(probabilities, expected["table"], atol=1e-5)
