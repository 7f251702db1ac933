"""NVIDIA, from Ampere on. Layouts and meanings follow the PTX ISA manual."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from treadle.lang import DType, Instruction, Matrix, Target, bf16, f16, f32, i8, i32, u8, u32, u64
from treadle.lang.chip import Assembly, Intrinsic, Machine, Type, add_to_fragments, gather_matrix, matrix_record
from treadle.lang.types import global_address, shared_address
from treadle.targets.meanings import dot_of_bytes, exp2_without_subnormals, from_lane, from_partner, pick_bytes

WORD, SHARED, GLOBAL = (u32, 1), (shared_address, 1), (global_address, 1)

#: Shared memory per block in KiB; and for the best-known card, multiprocessors, bytes and f32 operations a second.
CHIPS = {
    "sm_80": (163, 108, 1.9e12, 19e12),
    "sm_86": (99, 82, 0.9e12, 35e12),
    "sm_87": (163, 16, 0.2e12, 5e12),
    "sm_89": (99, 128, 1.0e12, 82e12),
    "sm_90": (227, 132, 3.0e12, 60e12),
    "sm_100": (227, 148, 7.0e12, 75e12),
    "sm_103": (227, 148, 7.0e12, 75e12),
    "sm_110": (227, 20, 0.27e12, 8e12),
    "sm_120": (99, 170, 1.7e12, 100e12),
    "sm_121": (99, 48, 0.27e12, 30e12),
}
_FIRST_PTX = {"sm_100": 86, "sm_103": 88, "sm_110": 90, "sm_120": 87, "sm_121": 88}


def _effect(
    text: str, *operands: Type, meaning: Callable[..., Any] = lambda machine: None, collective: bool = False
) -> Instruction:
    return Instruction(text.split()[0].rstrip(";"), Assembly(text), operands, None, meaning, True, collective)


@cache
def _shuffle_xor(mask: int) -> Instruction:
    spelling = Intrinsic(f"llvm.nvvm.shfl.sync.bfly.i32(i32 -1, {{0}}, i32 {mask}, i32 31)")
    return Instruction("shfl.bfly", spelling, (WORD,), WORD, partial(from_partner, mask=mask), collective=True)


@cache
def _await_copies(pending: int) -> Instruction:
    return _effect(f"cp.async.wait_group {pending};", meaning=lambda machine: machine.await_copies(pending))


@cache
def _load_matrices(turned: bool) -> Instruction:
    """Four 8 x 8 matrices of 16-bit values. Lane i names row i % 8 of matrix i // 8, and gets two values of each."""

    def meaning(machine: Machine, addresses: np.ndarray) -> np.ndarray:
        matrices = machine.read_now(addresses, 16).view(np.uint16).reshape(-1, 4, 8, 8)
        pairs = np.ascontiguousarray(matrices.swapaxes(-1, -2) if turned else matrices).view(np.uint32)
        return pairs.reshape(-1, 4, 32).swapaxes(-1, -2)

    spelling = Assembly(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16 {{r}}, [{{0}}];")
    return Instruction("ldmatrix", spelling, (SHARED,), (u32, 4), meaning, effects=True, collective=True)


_AMPERE = {
    "load_matrices": _load_matrices,
    "shuffle": Instruction(
        "shfl.idx",
        Intrinsic("llvm.nvvm.shfl.sync.idx.i32(i32 -1, {0}, {1}, i32 31)"),
        (WORD, WORD),
        WORD,
        from_lane,
        collective=True,
    ),
    "shuffle_xor": _shuffle_xor,
    "dot_unsigned": Instruction(
        "dp4a", Assembly("dp4a.u32.s32 {r}, {1}, {2}, {0};"), ((i32, 1), (u8, 4), (i8, 4)), (i32, 1), dot_of_bytes
    ),
    "permute_nibbles": Instruction(
        "prmt",
        Intrinsic("llvm.nvvm.prmt({0}, {1}, {2})"),
        (WORD, WORD, WORD),
        WORD,
        lambda low, high, selector: pick_bytes(low, high, selector >> np.arange(0, 16, 4) & 7),
    ),
    "exp2": Instruction(
        "ex2", Assembly("ex2.approx.ftz.f32 {r}, {0};"), ((f32, 1),), (f32, 1), exp2_without_subnormals
    ),
    "copy_async": _effect(
        "cp.async.cg.shared.global [{0}], [{1}], 16;",
        SHARED,
        GLOBAL,
        meaning=lambda machine, destination, source: machine.copy_async(destination, source, 16),
    ),
    "commit_copies": _effect("cp.async.commit_group;", meaning=lambda machine: machine.commit_copies()),
    "await_copies": _await_copies,
}

_HOPPER = {
    "release_successor": _effect("griddepcontrol.launch_dependents;"),
    "await_predecessor": _effect("griddepcontrol.wait;"),
    "create_signal": _effect(
        "mbarrier.init.shared.b64 [{0}], {1};", SHARED, WORD, meaning=lambda machine, *x: machine.create_signal(*x)
    ),
    "arrive": _effect("mbarrier.arrive.shared.b64 _, [{0}];", SHARED, meaning=lambda machine, *x: machine.arrive(*x)),
    "expect_bytes": _effect(
        "mbarrier.arrive.expect_tx.shared.b64 _, [{0}], {1};",
        SHARED,
        WORD,
        meaning=lambda machine, *x: machine.arrive(*x),
    ),
    "await_signal": Instruction(
        "mbarrier.try_wait",
        Assembly(
            "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [{0}], {1}; @!done bra again; }}"
        ),
        (SHARED, WORD),
        None,
        lambda machine, *x: machine.await_signal(*x),
        effects=True,
    ),
    "publish_to_copy_engine": _effect("fence.proxy.async.shared::cta;"),
    "copy_bulk": _effect(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{0}], [{1}], {2}, [{3}];",
        SHARED,
        GLOBAL,
        WORD,
        SHARED,
        meaning=lambda machine, *x: machine.copy_bulk(*x),
    ),
}


def _a(lane: Any, slot: Any) -> tuple[Any, Any]:
    return lane // 4 + slot // 2 % 2 * 8, lane % 4 * 2 + slot % 2 + slot // 4 * 8


def _b(lane: Any, slot: Any) -> tuple[Any, Any]:
    return lane % 4 * 2 + slot % 2 + slot // 2 * 8, lane // 4


def _mma(dtype: DType) -> Matrix:
    spelling = Assembly(f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {{r}}, {{1}}, {{2}}, {{0}};")
    return matrix_record(f"mma.m16n8k16.{dtype}", spelling, dtype, (16, 8, 16), (8, 4, 4), (_a, _b, _a))


@cache
def _warpgroup_multiply(dtype: DType, columns: int, turned: bool = False) -> Instruction:
    """Four waves each multiply their own A, laid out as for mma, by one B in shared memory.

    The descriptor names 16 depths of `columns` rows of 128 bytes, whose 16-byte pieces are swizzled by the row.
    If `turned`, each depth is such a row, and the descriptor also holds the distance between panels of 64 columns.
    """

    def meaning(machine: Machine, c: np.ndarray, a: np.ndarray, descriptor: np.ndarray) -> np.ndarray:
        start = (descriptor[..., :1, :] & 0x3FFF).astype(np.int64) << 4
        start = start[:1] if np.all(start == start.flat[0]) else start  # Waves that share a B read it once.
        column, depth, panel = np.arange(columns), np.arange(16)[:, None], (int(descriptor.flat[0]) >> 16 & 0x3FFF) << 4
        addresses = start + (
            column // 64 * panel + 2 * (column % 64) + 128 * depth if turned else 128 * column + 2 * depth
        )
        b = machine.read(addresses ^ addresses >> 3 & 0x70, dtype.numpy).astype(np.float64)
        return add_to_fragments(c, gather_matrix(a, _a, (16, 16)) @ b, _a)

    name, sums = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype}", (f32, columns // 2)
    spelling = Assembly(name + f" {{r}}, {{1}}, {{2}}, 1, 1, 1, {int(turned)};", in_place=True)
    return Instruction(name, spelling, (sums, (dtype, 8), (u64, 1)), sums, meaning, effects=True, collective=True)


@cache
def _warpgroup_await(pending: int) -> Instruction:
    return _effect(f"wgmma.wait_group.sync.aligned {pending};", collective=True)


@cache
def _hold(dtype: DType, lanes: int) -> Instruction:
    """No instruction: it keeps the compiler from moving work on these registers across a wgmma fence or wait."""
    held = (dtype, lanes)
    return Instruction("hold", Assembly("", in_place=True), (held,), held, lambda machine, value: value, effects=True)


@cache
def _set_registers(count: int, more: bool) -> Instruction:
    """Four waves give up registers, or wait to get those that others gave up."""
    return _effect(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};", collective=True)


_WARPGROUP = {
    "set_registers": _set_registers,
    "warpgroup_multiply": _warpgroup_multiply,
    "warpgroup_fence": _effect("wgmma.fence.sync.aligned;", collective=True),
    "warpgroup_commit": _effect("wgmma.commit_group.sync.aligned;", collective=True),
    "warpgroup_await": _warpgroup_await,
    "hold": _hold,
}


def nvidia(name: str) -> Target:
    kibibytes, processors, bandwidth, flops = CHIPS[name]
    generation = int(name.removeprefix("sm_"))
    records: dict[str, Any] = _AMPERE | (_HOPPER if generation >= 90 else {}) | (_WARPGROUP if generation == 90 else {})
    return Target(
        name,
        "nvidia",
        ("nvptx64-nvidia-cuda", name + "a" * (generation == 90), f"+ptx{_FIRST_PTX.get(name, 80)}"),
        wave=32,
        lanes=4,
        registers=255,
        shared_bytes=kibibytes << 10,
        processors=processors,
        bandwidth=bandwidth,
        flops=flops,
        features=frozenset(["f16", "bf16", "subnormal-matrix"]),
        records=records,
        matrices={dtype: _mma(dtype) for dtype in (f16, bf16)},
    )
