"""The NEON kernels, run by QEMU. Each launch is linked into a program that holds a copy of the device's memory."""

import shutil
import subprocess

import numpy as np
import oracle
import pytest
from oracle import COARSE, F16, MATMUL_ROUTES, assert_close, normal, wide

import treadle
from treadle import ops
from treadle.runtime import Buffer, Device, Program
from treadle.targets import Module, find_target

pytestmark = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("ld.lld")), reason="needs qemu-aarch64 and ld.lld"
)

BASE, SIZE = 1 << 28, 1 << 21

#: Reads the memory from standard input, runs every block of the launch that its first words describe, and writes it.
START = """
declare i64 @NAME(ptr, i64, ptr, i64)
@scratch = global [2097152 x i8] zeroinitializer, align 256
; mov x8, x6; svc 0; ret. They are given as words because llvmlite has no assembler for other processors.
@system = constant [3 x i32] [i32 u0xAA0603E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text.system", align 4
define void @_start() {
start:
  call i64 @system(i64 BASE, i64 SIZE, i64 3, i64 50, i64 -1, i64 0, i64 222) ; mmap
  call i64 @system(i64 0, i64 BASE, i64 SIZE, i64 0, i64 0, i64 0, i64 63) ; read
  %memory = inttoptr i64 BASE to ptr
  %blocks = load i64, ptr %memory
  %arguments = getelementptr i64, ptr %memory, i64 1
  br label %each
each:
  %block = phi i64 [0, %start], [%next, %each]
  %first = icmp eq i64 %block, 0
  %fresh = zext i1 %first to i64
  call i64 @NAME(ptr %arguments, i64 %block, ptr @scratch, i64 %fresh)
  %next = add i64 %block, 1
  %more = icmp slt i64 %next, %blocks
  br i1 %more, label %each, label %end
end:
  call i64 @system(i64 1, i64 BASE, i64 SIZE, i64 0, i64 0, i64 0, i64 64) ; write
  call i64 @system(i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 93) ; exit
  unreachable
}
define ptr @memset(ptr %to, i32 %value, i64 %size) {
start:
  %byte = trunc i32 %value to i8
  br label %test
test:
  %done = phi i64 [0, %start], [%next, %store]
  %more = icmp ult i64 %done, %size
  br i1 %more, label %store, label %end
store:
  %place = getelementptr i8, ptr %to, i64 %done
  store volatile i8 %byte, ptr %place
  %next = add i64 %done, 1
  br label %test
end:
  ret ptr %to
}
""".replace("BASE", str(BASE)).replace("SIZE", str(SIZE))


class Emulated(Device):
    name, target, memory_bytes, fault_address = "qemu", find_target("arm-neon"), SIZE, BASE + 4092

    def __init__(self, folder):
        super().__init__()
        self.folder, self.memory, self.used = folder, np.full(SIZE, 255, np.uint8), 4096
        self.fault = self.memory[4092:4096].data.cast("i")
        self.fault[0] = 0

    def allocate(self, size):
        start, self.used = self.used, self.used + size + 256 - size % 256
        assert self.used <= SIZE
        return Buffer(BASE + start, size, None)

    def write(self, address, source, stream=0):
        self.memory[address - BASE :][: source.nbytes] = source.reshape(-1).view(np.uint8)

    def read(self, address, destination, stream=0):
        destination.reshape(-1).view(np.uint8)[:] = self.memory[address - BASE :][: destination.nbytes]

    def link(self, module, binary):
        start = Module("start", (), 1, 0, module.machine, START.replace("NAME", module.name))
        (self.folder / "start.o").write_bytes(start.binary())
        (self.folder / "kernel.o").write_bytes(binary)
        subprocess.run(["ld.lld", "start.o", "kernel.o", "-o", module.key], cwd=self.folder, check=True)
        return self.folder / module.key

    def program(self, steps):
        return EmulatedProgram(self, steps)


class EmulatedProgram(Program):
    def __init__(self, device, steps):
        super().__init__(steps)
        self.device = device

    def run(self, addresses, stream=0):
        device = self.device
        for step in self.placed(addresses):
            device.write(BASE, np.int64([step.blocks, *(number for _, number in step.arguments)]))
            device.memory.tofile(device.folder / "memory")
            with (device.folder / "memory").open("rb") as memory:
                result = subprocess.check_output(["qemu-aarch64", "-cpu", "max", step.function.handle], stdin=memory)
            device.memory[:] = np.frombuffer(result, np.uint8)


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    return Emulated(tmp_path_factory.mktemp("neon"))


@pytest.mark.parametrize("route", MATMUL_ROUTES)
@pytest.mark.parametrize("format", ["f16", "q8_0", "q4_k", "iq4_nl"])
def test_neon_matmul(neon, format, route):
    x, w = normal(9, 512), treadle.quantize(normal(21, 512), format)
    assert_close(ops.matmul(x, w, route=route, device=neon), wide(x) @ wide(w).T, F16 if format == "f16" else COARSE)


@pytest.mark.parametrize("route", ["vector", "tiled"])
def test_neon_attention(neon, route):
    q, (k, v) = normal(9, 4, 32), normal(2, 50, 2, 32, dtype=np.float16)
    assert_close(ops.attention(q, k, v, True, route=route, device=neon), oracle.attention(q, k, v, True))


def test_neon_rows(neon):
    x = normal(3, 2, 38)
    found = ops.rope(ops.rms_norm(x, device=neon), [5, 6, 7], device=neon)
    assert_close(found, oracle.rope(oracle.rms_norm(x), [5, 6, 7]))
