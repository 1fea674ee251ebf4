import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from jitnet.core import cgroups, threads
from jitnet.core.memory_limit import memory_limit

JOB = "0::/slurm/job_7/step_0\n"


@pytest.fixture
def system(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "requested", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, "", 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, "", 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, "5", 5),
        (JOB, {"slurm/job_7/cpu.max": "400000 100000\n", "slurm/job_7/step_0/cpu.max": "max 100000\n"}, "", 4),
        ("2:cpu,cpuacct:/a\n", {"cpu/a/cpu.cfs_quota_us": "-1\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, "", 64),
        ("2:cpu,cpuacct:/docker/a\n", {"cpu/cpu.cfs_quota_us": "20\n", "cpu/cpu.cfs_period_us": "10\n"}, "", 2),
    ],
)
def test_the_default_threads_heed_quotas(membership, files, requested, expected, system, monkeypatch):
    system(membership, files)
    monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", 64)
    monkeypatch.setitem(os.environ, "OMP_NUM_THREADS", requested)
    assert threads._default_threads() == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            JOB,
            {"slurm/memory.max": "9000", "slurm/job_7/memory.max": "5000", "slurm/job_7/step_0/memory.max": "max"},
        ),
        ("4:memory:/user.slice/a\n0::/\n", {"memory/user.slice/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_memory_is_that_of_the_tightest_group(membership, files, system):
    system(membership, files)
    assert memory_limit() == 5000


@pytest.mark.usefixtures("system")
def test_windows_has_the_memory_of_the_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=7000))
    monkeypatch.setattr(sys, "platform", "win32")
    assert memory_limit() == 7000
