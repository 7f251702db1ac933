"""The devices that tests run on. TREADLE_TEST_DEVICES replaces the list, as in `cuda` or `cpu,sim:gfx1151`."""

import os
from pathlib import Path

import pytest

from treadle.cli import main
from treadle.runtime import device as runtime
from treadle.runtime import open_device

# Asking a driver would start it, and it would then be useless in the processes that other tests fork.
_PRESENT = [kind for kind, node in (("cuda", "/dev/nvidiactl"), ("hip", "/dev/kfd")) if Path(node).exists()]
_ASKED = [name for name in os.environ.get("TREADLE_TEST_DEVICES", "").split(",") if name]
DEVICES = _ASKED or ["cpu", "cpu:portable", "sim:sm_90", "sim:sm_80", "sim:gfx942", *_PRESENT]


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device, for what depends on the chip."""
    return request.param


@pytest.fixture(params=_ASKED or ["cpu", "sim:sm_90", *_PRESENT])
def kind_of_device(request):
    """One CPU, one simulated GPU and each real one, for what depends only on the kind."""
    return request.param


@pytest.fixture
def cuda():
    if "cuda" not in DEVICES:
        pytest.skip("needs an NVIDIA GPU")
    return "cuda"


@pytest.fixture
def cuda_torch(cuda):
    """PyTorch, where it can use the GPU."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def loaded(monkeypatch):
    """The names of the kernels that a device meets for the first time during the test."""
    names, trace = [], runtime.trace_schedule

    def recording(schedule, target):
        names.append(schedule.name)
        return trace(schedule, target)

    monkeypatch.setattr(runtime, "trace_schedule", recording)
    return names


@pytest.fixture(params=_ASKED or ["sim:sm_90", *_PRESENT])
def sm_90(request):
    """Each device that has Hopper's boxes and clusters."""
    if not open_device(request.param).target.has("copy_box"):
        pytest.skip("needs Hopper")
    return request.param


@pytest.fixture
def cli(capsys):
    """Runs `treadle` with the words of a line, then whole arguments. It returns the status, the output and errors."""

    def run(line, *arguments):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run
