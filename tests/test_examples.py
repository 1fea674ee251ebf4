"""The examples run and learn, and so do the code samples in the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest

import jitnet as jn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXPECTED = {
    "adding_problem": lambda said: said["Mean"] < 74_000,
    "character_model": lambda said: (
        said["Bits a character, on the last tenth"] < 0.8 * said["Bits a character, by frequency alone"]
    ),
    "long_delay": lambda said: said["Accuracy of RTRL"] > 0.95 and said["Accuracy of BPTT truncated at 10"] < 0.6,
    "reber_grammar": lambda said: said["Mean"] < 8440,
    "autoencoder": lambda said: said["Test RMSE"] < 0.6 * said["RMSE of the mean image"],
    "fine_tune_resnet": lambda said: said["Validation accuracy"] > 0.85,
    "contrastive": lambda said: said["Accuracy after"] > max(0.75, said["Accuracy before"] + 0.2),
    "controller": lambda said: said["Steps balanced before"] < 100 and said["Steps balanced after"] > 195,
    "physics": lambda said: said["Largest error"] < 0.002,
    "recommender": lambda said: said["Share of new likes ranked above a random item"] > 0.97,
    "unet": lambda said: said["Validation IoU"] > 0.8,
    "vae": lambda said: said["Nats an image, at most"] < 0.85 * said["Nats with independent pixels"],
    "gpt": lambda said: said["Loss on the last tenth"] < 0.85 * said["Loss by frequency alone"],
    "fine_tune_text": lambda said: said["Validation accuracy"] > 0.8,
    "forecast_etth1": lambda said: (
        said["Mean squared error on the test part"] < 0.6 * said["Of repeating the last day"]
    ),
    "gan": lambda said: said["Median distance from the ring"] < 0.2 and said["Share of the emptiest eighth"] > 0.05,
    "own_formulas": lambda said: said["Validation accuracy"] > 0.95,
    "own_cell": lambda said: said["Error of the last 500 forecasts"] < 0.3 * said["Error of repeating the last value"],
    "neural_ode": lambda said: (
        said["Mean error"] < 0.03 * said["Mean distance moved"] and said["Most steps"] > said["Fewest steps"]
    ),
    "spiking": lambda said: said["Validation accuracy"] > 0.9,
    "graph_network": lambda said: said["Share of nodes with the right distance"] > 0.95,
    "wgan": lambda said: said["Share of the light near the brightest pixel"] > 0.7 and said["Quarters with spots"] == 4,
    "actor_critic": lambda said: said["Steps balanced before"] < 60 and said["Steps balanced after"] > 180,
    "residual_net": lambda said: said["Validation accuracy"] > 0.97,
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch):
    if path.stem == "fine_tune_text":
        pytest.importorskip("tokenizers")
    monkeypatch.setattr("sys.argv", [str(path)])
    try:
        runpy.run_path(str(path))
    except jn.FileAccessError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    said = {
        name: float(value) for name, value in re.findall(r"^(.+): ([\d.e+-]+)$", capsys.readouterr().out, re.MULTILINE)
    }
    assert EXPECTED[path.stem](said), said


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_code_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert names["jn"] is jn
