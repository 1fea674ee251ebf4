import contextlib
import os

import hypothesis
import numba
import pytest

import jitnet as jn
from jitnet.core import cpu
from jitnet.engine import plan, team
from tests.bounds import check_flat_indices_too
from tests.support import guarded_memory

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")

VECTOR_UNITS = {"avx512": cpu.AVX512, "avx2": cpu.AVX2, "neon": cpu.NEON}


def pytest_addoption(parser):
    parser.addoption(
        "--vector-unit",
        choices=VECTOR_UNITS,
        help="Shape the kernels for another processor's registers. LLVM splits or pads the vectors for this one.",
    )


def pytest_configure(config):
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # several test processes share the cores
    if numba.config.BOUNDSCHECK:
        check_flat_indices_too()
    if name := config.getoption("--vector-unit"):
        cpu.vector_unit = lambda: VECTOR_UNITS[name]


@pytest.fixture(autouse=True)
def _divide_all_work(request, monkeypatch):
    """Tests are small, so without this they would never leave one thread."""
    jn.set_threads(2)
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("watched") == "as shipped":
        return
    monkeypatch.setattr(plan, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(plan, "_WORK_PER_EXTRA_SHARD", 20_000)
    monkeypatch.setattr(plan, "_WORK_PER_EXTRA_SAMPLE_SHARD", 200_000)
    monkeypatch.setattr(plan, "_USES_OF_EACH_WEIGHT", 0)
    monkeypatch.setitem(vars(team.TEAM), "worthwhile_work", 0)
    monkeypatch.setattr(team, "_LONGEST_REST", 0)


def pytest_generate_tests(metafunc):
    """A test that takes `watched` runs three times. "as shipped" also has the shipped thresholds for dividing work."""
    if "watched" in metafunc.fixturenames:
        metafunc.parametrize("watched", ["guarded", "reusing memory", "as shipped"], indirect=True)


@pytest.fixture
def watched(request):
    return guarded_memory if request.param == "guarded" else contextlib.nullcontext
