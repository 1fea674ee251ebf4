"""Real jobs of two and three ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jitnet as jn
from jitnet.core.ranks import Ranks, launched_ranks
from jitnet.storage.archive import read_archive
from tests.cli.support import NAMES, jitnet, metrics, sales, write
from tests.cli.test_resume import COMMAND
from tests.support import assert_same_state, small_classifier

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
needs_mpi = pytest.mark.skipif(not MPIEXEC, reason="there is no mpiexec")


def start(ranks, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


def finish(process):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.terminate()
    return process.returncode, output, errors


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_with_one_process(ranks):
    code, output, errors = finish(start(ranks, "-m", "tests.ranks.on_each_rank"))
    assert (code, output.count("agrees")) == (0, ranks), errors


@needs_mpi
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("error", "Rank 1 of 2 failed"),
        ("outside", "Rank 1 failed"),
        ("exit", "Rank 1 of 2 has ended"),
        ("death", "signal 9"),
    ],
)
def test_one_failure_ends_all(how, message):
    code, output, errors = finish(start(2, "-m", "tests.ranks.on_each_rank", how))
    assert code != 0
    assert message in output + errors
    assert how == "death" or "the disk is on fire" in errors


@needs_mpi
def test_the_command_resumes_on_another_number_of_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = "model=[{type: dense, units: 8, bias: false}, batch_norm, tanh, {type: dense, units: 1}]"
    arguments = ["train", "--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", "25"]
    arguments += ["--batch-size", "53", "--set", model, "--set", "dtype=float64"]
    jitnet(*arguments, "--out", "alone")

    slow = COMMAND.replace("main()", "import os, time; os.fsync = lambda _: time.sleep(0.1); main()")
    process, checkpoint = start(3, "-c", slow, *arguments, "--out", "ranks"), Path("ranks/checkpoint.safetensors")
    while process.poll() is None and not (checkpoint.exists() and read_archive(checkpoint)[1]["progress"]["step"]):
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    finish(process)
    assert not Path("ranks/model.safetensors").exists()

    code, output, errors = finish(start(2, "-m", "jitnet", "train", "--resume", "--out", "ranks"))
    assert (code, output.count("Wrote"), errors.count("Resuming after"), errors.count("Epoch 25/25")) == (0, 1, 1, 1), (
        errors
    )
    assert_same_state(
        *(jn.load(f"{name}/model.safetensors", raw=True).state_dict() for name in ("ranks", "alone")), 1e-8
    )
    assert metrics("ranks")["validation"] == pytest.approx(metrics("alone")["validation"])

    code, _, errors = finish(start(2, "-m", "jitnet", "train", "--data", "data.csv", "--target", "prize"))
    assert (code, errors.count("Did you mean 'price'"), "Traceback" in errors) == (1, 1, False), errors


@needs_mpi
def test_the_benchmark(tmp_path):
    arguments = ["bench", "ranks", "--only", "lenet", "--rounds", "1", "--json", str(tmp_path / "out.json")]
    code, output, errors = finish(start(2, "-m", "jitnet", *arguments))
    assert (code, output.count("A step on 2 ranks")) == (0, 1), errors
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["speedup"] == results["ms"]["one"]["median"] / results["ms"]["all"]["median"]


def test_shares_hold_each_row_once_and_the_first_is_never_empty():
    for size in range(1, 9):
        for count in range(1, 20):
            shares = [
                range(count)[type("Some", (Ranks,), {"rank": rank, "size": size})().share(count)]
                for rank in range(size)
            ]
            assert [row for share in shares for row in share] == list(range(count))
            assert len(shares[0]) == max(map(len, shares)) == -(-count // size)


def test_without_the_extra(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    for use in (launched_ranks, lambda: jn.Trainer(small_classifier(), comm="world")):
        with pytest.raises(jn.MissingExtraError, match=r"jitnet\[mpi\]"):
            use()
