"""A run that is stopped and resumed ends as one that never was."""

import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import jitnet as jn
from jitnet.runs import run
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


def start_long_run(*arguments):
    process = start(
        "--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", "99999", *arguments
    )
    assert any("Epoch" in line for line in process.stderr)
    return process


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_a_run_is_saved_though_the_reader_of_its_messages_has_gone(name):
    """As under `2>&1 | tee log`, where Ctrl-C ends tee first."""
    number = getattr(signal, name)
    handler = signal.signal(number, signal.default_int_handler)  # children would inherit its being ignored
    code = COMMAND.replace("= 0", "= 1e9")  # so the only later save is the one that the signal asks for
    with (
        mock.patch(f"{__name__}.COMMAND", code),
        start_long_run("--out", "stopped", "--set", "callbacks=[]") as process,
    ):
        signal.signal(number, handler)
        process.stderr.close()
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert saved_step() > 0


def test_a_run_has_its_folder_to_itself():
    arguments = ["train", "--data", "data.csv", "--target", "price", "--epochs", 1]
    with start_long_run("--set", "callbacks=[]") as process:
        try:
            for option in ("--overwrite", "--resume"):
                assert "Another run is using" in jitnet(*arguments, "--out", "runs/data", option, code=1).stderr
        finally:
            process.kill()
    jitnet(*arguments, "--out", "runs/data", "--overwrite")


def test_runs_that_start_together_get_different_folders(monkeypatch):
    """The second starts while the first is still reading its data."""
    arguments, prepare = ["train", "--data", write("data.csv", [NAMES, *sales()]), "--target", "price"], run.prepare

    def after_another_run(*given):
        monkeypatch.setattr(run, "prepare", prepare)
        jitnet(*arguments, "--epochs", 1)
        return prepare(*given)

    monkeypatch.setattr(run, "prepare", after_another_run)
    jitnet(*arguments, "--epochs", 2)
    assert [len(Path(f"runs/{name}/history.csv").read_text().splitlines()) for name in ("data", "data-2")] == [3, 2]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk():
    jitnet("train", "--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", 1)
    with open("/dev/full", "wb") as full:
        for command in ("predict", "evaluate"):
            done = subprocess.run(
                [sys.executable, "-m", "jitnet", command, "runs/data", "data.csv"], stdout=full, stderr=subprocess.PIPE
            )
            assert (done.returncode, done.stderr) == (1, b"Error: Cannot write the output: No space left on device.\n")


def test_other_settings_or_data_are_refused_and_more_epochs_are_not():
    arguments = ["train", "--data", write("data.csv", [NAMES, *sales()]), "--target", "price", "--epochs", 2]
    jitnet(*arguments)
    assert (
        "began with lr: 0.032, so it cannot go on with 0.1"
        in jitnet(*arguments, "--resume", "--lr", 0.1, code=1).stderr
    )
    assert "Epoch 3/3" in jitnet("train", "--resume", "--epochs", 3).stderr
    assert len(Path("runs/data/history.csv").read_text().splitlines()) == 4
    write("data.csv", [NAMES, *sales(seed=1)])
    assert "the data or its split has changed" in jitnet("train", "runs/data/config.yaml", "--resume", code=1).stderr
