"""The HIP runtime, through the real hip-python and comgr, against hip_double.c.

hip-python keeps the first library that it loads, so each test runs in a process of its own.
"""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle import DeviceError, InputError, lang, ops
from treadle.runtime import dlpack, open_device
from treadle.runtime.device import Step
from treadle.runtime.registry import best_device, device_names

HERE = Path(__file__).parent
MI300 = "gfx942:sramecc+:xnack-"
hip = pytest.importorskip("rocm.bindings.hip", reason="hip-python is for x86-64 Linux")


def build_rocm(folder, *options):
    (folder / "lib").mkdir()
    command = ["gcc", "-shared", "-fPIC", *options, HERE / "hip_double.c", "-o", folder / "lib/libamdhip64.so"]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture(scope="module")
def rocm(tmp_path_factory, comgr_path):
    folder = build_rocm(tmp_path_factory.mktemp("rocm"))
    (folder / "lib/libamd_comgr.so").symlink_to(comgr_path)
    return folder


def isolated(scenario, rocm, folder, chips=MI300):
    settings = {"ROCM_PATH": str(rocm), "DOUBLE_CHIPS": chips, "DOUBLE_LOG": str(folder / "log")}
    command = [sys.executable, __file__, scenario.__name__]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def on_double(chips=MI300):
    def decorate(scenario):
        SCENARIOS[scenario.__name__] = scenario
        return lambda rocm, tmp_path: isolated(scenario, rocm, tmp_path, chips)

    return decorate


def scenario(function):
    return SCENARIOS.setdefault(function.__name__, function)


SCENARIOS = {}


def double():
    return ctypes.CDLL(os.environ["ROCM_PATH"] + "/lib/libamdhip64.so")


def logged(*kinds):
    """The lines of those kinds since the last call, with numbers as ints."""
    log = Path(os.environ["DOUBLE_LOG"])
    lines = [line.split() for line in log.read_text().splitlines()]
    log.write_text("")
    return [[int(word) if word.lstrip("-").isdigit() else word for word in line] for line in lines if line[0] in kinds]


def new_stream():
    return int(hip.hipStreamCreateWithFlags(0)[1])


def program_of(device, launches, blocks=5):
    """Launch i passes slot 1 plus 16 i, the number -7 - i, and slot 0."""

    def body():
        cells, thread = lang.shared(lang.i64, 128), lang.thread_index()
        cells[thread] = lang.pointer("source", lang.i64)[thread] + lang.parameter("number")
        lang.barrier()
        lang.pointer("out", lang.i64)[thread] = cells[127 - thread]

    (function,) = device.load([lang.trace("mirror", body, device.target, 128)])
    assert function.parameters == ("source", "number", "out")
    return device.program([Step(function, blocks, [(1, 16 * i), (None, -7 - i), (0, 0)]) for i in range(launches)])


def kernels_of(launches, out, source):
    return [["kernel", "mirror", 5, 128, 1024, source + 16 * i, -7 - i, out] for i in range(launches)]


def refused(message):
    with pytest.raises(DeviceError, match=message):
        open_device("hip")
    assert not best_device().name.startswith("hip")


@scenario
def without_rocm():
    refused("no ROCm")


@scenario
def without_gpu():
    refused("ROCm is installed and found no GPU")


@scenario
def with_old_chip():
    refused("hip:0 is an unsupported chip, gfx906: .* gfx90a")


@scenario
def with_old_rocm():
    refused("needs ROCm 6")


@scenario
def without_comgr():
    refused("comgr library did not load")


@pytest.mark.parametrize(
    ("check", "chips", "options", "library"),
    [
        (without_rocm, "", [], "libamdhip64.so"),
        (without_gpu, "", [], None),
        (with_old_chip, "gfx906:xnack-", [], None),
        (with_old_rocm, MI300, ["-DROCM_5"], None),
        (without_comgr, MI300, [], "libamd_comgr.so"),
    ],
)
def test_each_reason_for_having_no_device_is_told_apart(check, chips, options, library, tmp_path):
    build_rocm(tmp_path, *options)
    if library:  # An empty file cannot load, and keeps the search from reaching an installed ROCm.
        (tmp_path / "lib" / library).write_bytes(b"")
    isolated(check, tmp_path, tmp_path, chips)


def test_the_real_runtime_without_a_gpu_says_so(comgr_path, tmp_path, monkeypatch):
    if not comgr_path.with_name("libamdhip64.so").exists() or Path("/dev/kfd").exists():
        pytest.skip("needs the HIP runtime on a machine with no AMD GPU")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(comgr_path.parent))  # conda-forge's build needs its own libstdc++.
    isolated(without_gpu, comgr_path.parent.parent, tmp_path)


@on_double(f"{MI300} gfx1152 gfx950")
def test_each_device_has_its_own_chip():
    assert device_names("hip") == ["hip:0", "hip:1", "hip:2"]
    assert open_device("hip").description == "Test double, gfx942, 10 multiprocessors"
    assert open_device("hip:1").description == "Test double, gfx1152, 11 multiprocessors"
    assert open_device("hip:2").target.shared_bytes == 65536
    first, second = (program_of(open_device(name), 1) for name in ("hip:0", "hip:1"))
    first.run([0, 0])
    second.run([0, 0])
    assert logged("load", "launch") == [["load", 0, 0x4C], ["load", 1, 0x55], ["launch", 0, 0], ["launch", 1, 0]]
    with pytest.raises(DeviceError, match="there is no hip:3"):
        open_device("hip:3")


@on_double()
def test_arguments_reach_the_kernel_in_order():
    program, stream = program_of(open_device("hip"), 2), new_stream()
    program.run([2**40, 2**41])
    assert logged("kernel") == kernels_of(2, 2**40, 2**41)
    program.run([512, 2**41], stream)
    first, second = kernels_of(2, 512, 2**41)
    assert logged("launch", "kernel") == [["launch", 0, stream], first, ["launch", 0, stream], second]
    with pytest.raises(DeviceError, match="pass fewer rows"):
        program_of(open_device("hip"), 1, blocks=2**25)


@on_double()
def test_a_long_program_is_one_graph_for_each_set_of_addresses():
    device, stream = open_device("hip"), new_stream()
    program = program_of(device, 6)
    for out, new in ((256, True), (256, False), (512, True), (256, False)):
        program.run([out, 4096], stream)
        expected = [["instantiate"]] * new + [["graph", 0, stream], *kernels_of(6, out, 4096)]
        assert logged("instantiate", "graph", "launch", "kernel") == expected
    for out in range(12):
        program.run([out, 0])
    del program
    gc.collect()
    device.synchronize()
    assert logged("destroy") == [["destroy", "idle"]] * 14


@on_double()
def test_launches_join_the_callers_capture():
    program, stream = program_of(open_device("hip"), 6), new_stream()
    hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
    program.run([256, 4096], stream)
    assert logged("instantiate", "kernel") == []
    hip.hipGraphLaunch(hip.hipGraphInstantiateWithFlags(hip.hipStreamEndCapture(stream)[1], 0)[1], 0)
    assert logged("kernel") == kernels_of(6, 256, 4096)


@on_double()
def test_errors_are_named_and_leave_the_device_usable():
    device = open_device("hip")
    program = program_of(device, 6)
    for call, code, name, action in (
        (b"hipModuleLaunchKernel", 701, "LaunchOutOfResources", lambda: program.run([256, 4096])),
        (b"hipGraphInstantiateWithFlags", 2, "OutOfMemory", lambda: program.run([256, 4096])),
        (b"hipModuleLoadData", 209, "NoBinaryForGpu", lambda: program_of(device, 1)),
        (b"hipDeviceSynchronize", 700, "IllegalAddress", device.synchronize),
        (b"hipStreamSynchronize", 719, "LaunchFailure", treadle.Array.of([1], device).numpy),
    ):
        double().plant(call, code)
        with pytest.raises(DeviceError, match=f"HIP reports hipError{name}: "):
            action()
        assert double().hipGetLastError() == 0
    program.run([256, 4096])
    assert logged("kernel") == kernels_of(6, 256, 4096)


@on_double()
def test_running_out_of_memory():
    device = open_device("hip")
    held = device.allocate(40 << 20)
    for size in (40 << 20, 1 << 70):
        with pytest.raises(DeviceError, match="out of memory"):
            device.allocate(size)
    del held
    assert double().bytes_in_use() == 0
    assert device.allocate(40 << 20).size == 40 << 20


@on_double()
def test_copies_events_and_the_fault_word():
    device, values = open_device("hip"), np.arange(35, dtype=np.float32).reshape(5, 7)
    array, later = treadle.Array.of(values, device), np.zeros_like(values)
    np.testing.assert_array_equal(array.numpy(), values)
    device.read_later(array.buffer.address, later)()
    np.testing.assert_array_equal(later, values)
    assert treadle.Array.of(values[:0], device).numpy().shape == (0, 7)
    program = program_of(device, 2)
    assert device.seconds(lambda: program.run([0, 0])) == 0.006
    ctypes.c_int32.from_address(device.fault_address).value = 1
    with pytest.raises(InputError, match="index on hip:0"):
        device.synchronize()


@on_double("gfx1100 gfx1201")
def test_an_op_runs_where_a_dlpack_array_lives():
    class Foreign:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, stream):
            assert stream == 0  # DLPack's name for ROCm's default stream.
            return x.__dlpack__()

    x = treadle.Array.of(np.ones((3, 64), np.float32), "hip:1")
    assert x.__dlpack_device__() == (10, 1)
    assert dlpack.borrow(x.__dlpack__())[:3] == (x.buffer.address, lang.f32, (3, 64))
    y = ops.rms_norm(Foreign())
    launch, kernel = logged("launch", "kernel")
    assert launch == ["launch", 1, 0]
    assert {x.buffer.address, y.buffer.address} <= set(kernel)


if __name__ == "__main__":
    # comgr finds its own dependencies only from its real place.
    if (link := Path(os.environ["ROCM_PATH"], "lib/libamd_comgr.so")).is_symlink():
        ctypes.CDLL(str(link.resolve()))
    SCENARIOS[sys.argv[1]]()
