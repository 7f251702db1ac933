"""The real comgr links every chip's objects."""

import struct

import pytest

from treadle import DeviceError, Spec, Weight, ops
from treadle.runtime.device import trace_schedule
from treadle.targets import Module, find_target
from treadle.targets.amd import CHIPS

#: EF_AMDGPU_MACH, from LLVM's AMDGPU user guide.
MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F, "gfx1100": 0x41, "gfx1151": 0x4A, "gfx1201": 0x4E}
SHARED_OBJECT, VERSION_5 = 3, 3


@pytest.fixture
def comgr(comgr_path):
    from treadle.runtime.comgr import Comgr

    return Comgr(str(comgr_path))


@pytest.mark.parametrize("chip", CHIPS)
def test_linking_keeps_the_chip_and_exports_the_kernel(comgr, chip):
    plan = ops.matmul.plan(Spec((4, 256), "f32"), Weight("f16", (64, 256)), route="skinny", target=chip)
    target = find_target(chip)
    module = Module.of(trace_schedule(plan.launches[-1].schedule, target), target)
    linked = comgr.link(module.binary(), chip)
    (kind,), (flags,) = struct.unpack_from("<H", linked, 16), struct.unpack_from("<I", linked, 48)
    assert (kind, linked[8]) == (SHARED_OBJECT, VERSION_5)
    assert linked[48:52] == module.binary()[48:52]
    assert chip not in MACHINES or flags & 0xFF == MACHINES[chip]
    assert f"{module.name}.kd\0".encode() in linked
    assert f"amdgcn-amd-amdhsa--{chip}".encode() in linked


def test_a_damaged_object_is_an_error(comgr):
    with pytest.raises(DeviceError, match="could not link"):
        comgr.link(b"\x7fELF" + bytes(100), "gfx942")
