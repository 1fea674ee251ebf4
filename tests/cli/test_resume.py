"""A run that is stopped and resumed ends as one that never was."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jitnet as jn
from jitnet.storage.archive import read_archive
from tests.cli.support import NAMES, jitnet, metrics, sales, write
from tests.support import assert_same_state

# Saves after every burst, so that there is something to stop even in a short run
COMMAND = """
from jitnet.cli.main import main
from jitnet.training import checkpoint
checkpoint._LEAST_SECONDS = checkpoint._SECONDS_FOR_EACH_SAVING = 0
main()
"""


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, "train", *arguments],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    )


def saved_step():
    path = Path("stopped/checkpoint.safetensors")
    return read_archive(path)[1]["progress"]["step"] if path.exists() else 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_after_ctrl_c_sigterm_and_kill():
    arguments = [
        "--data",
        write("data.csv", [NAMES, *sales(400)]),
        "--target",
        "price",
        "--epochs",
        "150",
        "--batch-size",
        "8",
    ]
    arguments += [
        "--set",
        "model=[{type: dense, units: 16}, batch_norm, relu, {type: dropout, rate: 0.2}, {type: dense, units: 1}]",
    ]
    arguments += ["--set", "callbacks=[{type: early_stopping, patience: 150}]"]
    with start(*arguments, "--out", "whole") as process:
        process.communicate()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # which children inherit, if it was ignored
    for number, code in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        before = saved_step()
        with start(*arguments, "--out", "stopped", "--resume") as process:
            while saved_step() < before + 100 and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(number)
            said = process.communicate()[1]
        assert process.returncode == code, said
        assert ("--resume --out stopped" in said) == (code > 0)
    signal.signal(signal.SIGINT, handler)
    with start("--resume", "--out", "stopped") as process:
        assert "Resuming after step" in process.communicate()[1]
    assert_same_state(*(jn.load(f"{name}/model.safetensors", raw=True).state_dict() for name in ("stopped", "whole")))
    assert metrics("stopped") == metrics("whole")


def test_other_settings_or_data_are_refused_and_more_epochs_are_not():
    arguments = ["train", "--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", 2]
    jitnet(*arguments)
    assert (
        "began with lr: 0.005, so it cannot go on with 0.1"
        in jitnet(*arguments, "--resume", "--lr", 0.1, code=1).stderr
    )
    assert "Epoch 3/3" in jitnet("train", "--resume", "--epochs", 3).stderr
    assert len(Path("runs/data/history.csv").read_text().splitlines()) == 4
    write("data.csv", [NAMES, *sales(seed=1)])
    assert "the data or its split has changed" in jitnet("train", "runs/data/config.yaml", "--resume", code=1).stderr
