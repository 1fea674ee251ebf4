"""The real numba-cuda on mock_driver.c, which test_cuda.py builds. Nothing is computed, so results are not compared."""

import ast
import contextlib
import ctypes
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from jitnet.benchmarks import gpu
from jitnet.benchmarks.cases import cases
from numba import cuda, types

import jitnet as jn
from jitnet import kernels
from jitnet.cuda import card, launches, runtime
from jitnet.engine.devices import device_named
from jitnet.engine.gpu import Gpu
from jitnet.training.steps.runner import Runner
from tests.support import assert_same_state, blobs, small_classifier

DRIVER = ctypes.CDLL("libcuda.so.1")
DRIVER.mock_is_allocated.argtypes = ctypes.c_void_p, ctypes.c_size_t
CHECK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
# Sums over a whole batch, and a few figures for each channel or step
MEANT_IN_FLOAT64 = {
    "losses.add_total", "losses.record_loss", "lru.fill_table", "norms.add_moments", "norms.use_batch_statistics",
    "norms.use_running_statistics", "updates.add_squares",
}  # fmt: skip


def count(what):
    return ctypes.c_long.in_dll(DRIVER, f"mock_{what}").value


@contextlib.contextmanager
def checking_launches(check):
    callback, slot = CHECK(check), ctypes.c_void_p.in_dll(DRIVER, "mock_check_launch")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None


@contextlib.contextmanager
def card_with(free_bytes):
    capacity = ctypes.c_size_t.in_dll(DRIVER, "mock_capacity")
    cuda.current_context().deallocations.clear()
    before, capacity.value = capacity.value, capacity.value - cuda.current_context().get_memory_info()[0] + free_bytes
    try:
        yield
    finally:
        capacity.value = before


def members(kind):
    return [each for member in kind for each in members(member)] if isinstance(kind, types.BaseTuple) else [kind]


class Compiled:
    def __init__(self, kernel, given):
        self.name = f"{kernel.body.__module__.rpartition('.')[2]}.{kernel.body.__name__}"
        self.kinds, self.library = members(given), kernel.dispatcher.overloads[given,].library
        self.ptx = self.library.get_asm_str()
        declared = re.search(r"\.entry \w+\((.*?)\)", self.ptx, re.DOTALL)[1]
        self.sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]

    def read(self, parameters):
        """As many bytes of each as the machine code expects."""
        return [int.from_bytes(ctypes.string_at(parameters[i], size), "little") for i, size in enumerate(self.sizes)]

    def has_sound_arrays(self, parameters):
        words = self.read(parameters)
        for kind in self.kinds:
            length = 5 + 2 * kind.ndim if isinstance(kind, types.Array) else 1
            own, words = words[:length], words[length:]
            if isinstance(kind, types.Array):
                _, _, cells, itemsize, address = own[:5]
                is_in_place = address % itemsize == 0 and DRIVER.mock_is_allocated(address, cells * itemsize)
                if not (is_in_place and cells == math.prod(own[5 : 5 + kind.ndim])):
                    return False
        return not words


@pytest.fixture(scope="module")
def compiled():
    """Each kernel that has been bound, by its handle."""
    found, function_of = {}, launches._function

    def noting(kernel, given):
        function = function_of(kernel, given)
        if int(function) not in found:
            found[int(function)] = Compiled(kernel, given)
        return function

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launches, "_function", noting)
        yield found


@pytest.fixture
def _checked(compiled):
    with checking_launches(lambda handle, parameters: compiled[handle].has_sound_arrays(parameters)):
        yield


def all_kernels():
    """The twins, and the CPU's portable kernels."""
    names = {f"{twin.__module__.rpartition('.')[2]}.{twin.__name__}" for twin, _ in runtime.TWINS.values()}
    return {"runtime.count_step", "runtime.append_digit", *names} | {
        f"{path.stem}.{node.name}"
        for path in Path(kernels.__file__).parent.glob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if any(ast.unparse(each).startswith("portable_") for each in getattr(node, "decorator_list", ()))
    }


def run_case(case):
    with contextlib.suppress(jn.DivergenceError), np.errstate(all="ignore"):  # as no loss is ever written
        case("cuda")


@pytest.mark.usefixtures("_checked")
def test_every_kernel_compiles_launches_and_stays_in_float32(compiled, monkeypatch):
    assert device_named("cuda").uses_graphs
    for name, case in cases(small=True).items():
        for uses_graphs in (False, True):
            monkeypatch.setattr(device_named("cuda"), "uses_graphs", uses_graphs)
            launched, replayed = count("launches"), count("graph_launches")
            run_case(case)
            assert count("launches") > launched, name
            assert (count("graph_launches") > replayed) == uses_graphs, name
    assert {each.name for each in compiled.values()} == all_kernels()
    too_wide = {}
    for each in compiled.values():
        assert ".target sm_90" in each.ptx
        if each.name.startswith(("product.multiply", "product.add", "attention.attend")):
            assert ".local" not in each.ptx, f"{each.name} keeps its sums outside the registers"
            assert re.search(r"ld\.shared\.v[24]", each.ptx), f"{each.name} has no vector loads"
        assert ".target sm_80" in each.library.get_asm_str(cc=(8, 0))
        # NVIDIA's own sinf and cosf reduce a large argument with one product by this constant, π / 2⁶⁵.
        ptx = re.sub(r"mul\.f64.*0d3BF921FB54442D19;", "", each.ptx)
        wide = set(re.findall(r"^\s*((?:add|sub|mul|div|fma|rcp|sqrt|setp)[\w.]*\.f64)", ptx, re.MULTILINE))
        allowed = {"sqrt.rn.f64"} if each.name == "updates.update" else set()  # of the gradient's squared norm
        too_wide |= {each.name: wide} if wide - allowed and each.name not in MEANT_IN_FLOAT64 else {}
    assert not too_wide


@runtime.Kernel
def take_anything(matrix, pair, scale, nothing):
    matrix[0, 0] = pair[0][0] * pair[1] * scale


def test_arguments_are_marshalled_as_numba_cuda_does(compiled):
    arrays = [cuda.device_array(shape, dtype) for shape, dtype in ((9, "i8"), ((3, 5), "f4"), (7, "u1"))]
    ours = [launches.DeviceArray(each.__cuda_array_interface__["data"][0], each.shape, each.dtype) for each in arrays]
    seen = []

    def given(here, matrix, row):
        return here, (matrix, (row, np.int64(-3)), np.float32(0.1), ())

    launch = launches.bind(take_anything, 2, *given(*ours))
    with checking_launches(lambda handle, parameters: seen.append(compiled[handle].read(parameters)) or True):
        launch()
        take_anything.dispatcher[2, runtime.THREADS](given(*arrays))
    assert seen[0] == seen[1]
    compiled.popitem()


@pytest.mark.usefixtures("_checked")
def test_a_stray_pointer_would_be_noticed():
    here = cuda.device_array(64, "i8")
    beyond = launches.DeviceArray(here.__cuda_array_interface__["data"][0], (65,), here.dtype)
    with pytest.raises(jn.DeviceError, match="INVALID_VALUE"):
        launches.bind(runtime.count_step, 1, beyond, (np.int64(0),))()


def step(trainer, x, y):
    with pytest.raises(jn.DivergenceError):  # as no loss is ever written
        trainer.step(x, y)


@pytest.mark.usefixtures("_checked")
def test_a_later_step_binds_and_allocates_nothing_and_leaves_the_weights_there(monkeypatch):
    # The mock writes no loss, so every step seems to diverge, and the search for the cause would build a second plan.
    monkeypatch.setattr(Runner, "_replay", lambda *_: None)
    net = jn.Sequential([jn.Dense(100_000), jn.Dense(3)], 5, device="cuda")
    trainer, (x, y), weights = jn.Trainer(net), blobs(4), net.state_dict()
    step(trainer, x, y)
    before = {what: count(what) for what in ("graph_launches", "allocations", "bytes_uploaded", "bytes_downloaded")}
    monkeypatch.delattr(launches, "bind")
    step(trainer, x + 1, y)
    launched, allocated, *copied = (count(what) - earlier for what, earlier in before.items())
    assert (launched > 0, allocated) == (True, 0)
    assert max(copied) < weights["0.bias"].nbytes
    assert_same_state(net.state_dict(), weights)


@pytest.mark.usefixtures("_checked")
def test_other_threads_can_predict():
    net, launched = small_classifier(device="cuda"), count("launches")
    net.predict(blobs(2)[0])
    assert ThreadPoolExecutor(1).submit(net.predict, blobs(2)[0]).result().shape == (2, 3)
    assert count("launches") > launched


@pytest.mark.usefixtures("_checked")
def test_a_small_card_takes_large_data_in_batches_and_refuses_a_large_model():
    x, y = np.zeros((400_000, 5)), np.arange(400_000) % 3
    with card_with(free_bytes=x.nbytes // 2):
        launched = count("launches")
        run_case(lambda device: jn.Trainer(small_classifier(device=device)).fit(x, y, progress=False))
        assert count("launches") > launched
        with pytest.raises(jn.DeviceMemoryError, match="smaller batch or model"):
            jn.Sequential([jn.Dense(x.size)], 1, device="cuda")


def test_an_uploads_source_may_change_at_once():
    for size in (10, 1 << 20):
        source, memory, back = np.ones(size), card.Memory(8 * size), np.empty(size)
        memory.upload(source.ctypes.data, source.nbytes)
        source[:] = 2
        memory.download(back.ctypes.data, back.nbytes)
        assert (back == 1).all()


def test_graphs_that_fail_their_check_are_not_used():
    def write(_, parameters):  # as the kernel would, but only when it is launched by itself
        address = ctypes.c_void_p.from_address(parameters[4]).value
        DRIVER.cuStreamSynchronize(None)
        (ctypes.c_int64 * (runtime.STEP + 1)).from_address(address)[runtime.STEP] += 1
        return True

    with checking_launches(write), pytest.warns(UserWarning, match="one by one"):
        assert not Gpu().uses_graphs


def test_an_array_on_the_gpu_is_accepted():
    x, net = blobs(2)[0], small_classifier()
    np.testing.assert_array_equal(net.predict(cuda.to_device(x)), net.predict(x))


def test_the_check_saves_each_case_and_goes_on_after_a_fault(monkeypatch):
    monkeypatch.setattr(device_named("cuda"), "uses_graphs", False)
    names = [name for name in cases(small=True) if re.search(r"layer (abs|arctan|elu) ", name)]
    kept, before = [], count("launches")
    run_case(cases(small=True)[names[0]])
    monkeypatch.setenv("MOCK_DRIVER_FAULT_AT", str(count("launches") - before + 1))  # in each process's second case
    results = gpu.run(names, True, 1, print, lambda so_far: kept.append(len(so_far["comparisons"])))
    assert kept == [1, 2, 3]
    assert ["ILLEGAL_ADDRESS" in each.get("error", "") for each in results["comparisons"].values()] == [0, 1, 0]
