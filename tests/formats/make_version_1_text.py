"""How the files in version_1_text/ were made. They are never made again."""

import json
import tempfile
from pathlib import Path

import jitnet as jn
from jitnet.sklearn import JitnetTableClassifier
from tests.cli.test_text import reviews
from tests.pretrained.models import TEXTS, write_bert

FOLDER = Path(__file__).with_name("version_1_text")
ROWS = {"body": ["the box came BAD", "good, and quite late", "", "ｂａｄ 好"], "price": [20, 30, 40, 50]}  # noqa: RUF001


def main():
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        encoder = jn.load_encoder(write_bert(Path(folder), width=16)).add_adapters(2)
        encoder.save(FOLDER / "encoder.safetensors", precision="int8")
        price, body, verdict, _ = zip(*reviews(60)[1:], strict=True)
        model = JitnetTableClassifier(quick=True, epochs=3, text_encoder=folder).fit(
            {"price": price, "body": body}, verdict
        )
    model.predictor_.net.save(FOLDER / "table.safetensors", precision="int8")
    expected = {
        "encoder": jn.load_encoder(FOLDER / "encoder.safetensors").encode(TEXTS[:-1])[:, :3].tolist(),
        "table": jn.load_predictor(FOLDER / "table.safetensors").predict_proba(ROWS).tolist(),
    }
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
