"""NVIDIA, from Ampere on. Layouts and meanings follow the PTX ISA manual."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from treadle.lang import DType, Instruction, Matrix, Target, bf16, f16, f32, i8, i32, u8, u32
from treadle.lang.chip import Assembly, Intrinsic, Machine, matrix_record
from treadle.targets import hopper
from treadle.targets.meanings import dot_of_bytes, exp2_without_subnormals, from_lane, from_partner, pick_bytes
from treadle.targets.ptx import GLOBAL, SHARED, WORD, effect, rows_of_sixteen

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
_FIRST_PTX = {"sm_90": 81, "sm_100": 86, "sm_103": 88, "sm_110": 90, "sm_120": 87, "sm_121": 88}


@cache
def _shuffle_xor(mask: int) -> Instruction:
    spelling = Intrinsic(f"llvm.nvvm.shfl.sync.bfly.i32(i32 -1, {{0}}, i32 {mask}, i32 31)")
    return Instruction("shfl.bfly", spelling, (WORD,), WORD, partial(from_partner, mask=mask), collective=True)


@cache
def _await_copies(pending: int) -> Instruction:
    return replace(effect(f"cp.async.wait_group {pending};"), meaning=lambda machine: machine.await_copies(pending))


@cache
def _load_matrices(turned: bool) -> Instruction:
    """Four 8 x 8 matrices of 16-bit values. Lane i names row i % 8 of matrix i // 8, and gets two values of each."""

    def meaning(machine: Machine, addresses: np.ndarray) -> np.ndarray:
        matrices = machine.read_now(addresses, 16).view(np.uint16).reshape(-1, 4, 8, 8)
        pairs = np.ascontiguousarray(matrices.swapaxes(-1, -2) if turned else matrices).view(np.uint32)
        return pairs.reshape(-1, 4, 32).swapaxes(-1, -2)

    spelling = Assembly(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16 {{r}}, [{{0}}];")
    return Instruction("ldmatrix", spelling, (SHARED,), (u32, 4), meaning, effects=True, collective=True)


def _permuted(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Three bits of each nibble pick a byte. The fourth asks for its sign instead."""
    nibbles = selector >> np.arange(0, 16, 4)
    picked = pick_bytes(low, high, nibbles & 7).view(np.int8)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)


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
        _permuted,
    ),
    # The same word. The assembler would otherwise fetch a constant anew for each instruction that wants a register.
    "in_register": Instruction(
        "in_register",
        Assembly("{{ .reg .b32 one; mov.u32 one, %lanemask_eq; popc.b32 one, one; mul.lo.u32 {r}, one, {0}; }}"),
        (WORD,),
        WORD,
        lambda word: word,
    ),
    "exp2": Instruction(
        "ex2", Assembly("ex2.approx.ftz.f32 {r}, {0};"), ((f32, 1),), (f32, 1), exp2_without_subnormals
    ),
    "copy_async": effect("cp.async.cg.shared.global [{0}], [{1}], 16;", SHARED, GLOBAL, meaning="copy_async"),
    "commit_copies": effect("cp.async.commit_group;", meaning="commit_copies"),
    "await_copies": _await_copies,
}

_COPY_BULK = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"

_SINCE_HOPPER = {
    "release_successor": effect("griddepcontrol.launch_dependents;"),
    "await_predecessor": effect("griddepcontrol.wait;"),
    "create_signal": effect("mbarrier.init.shared.b64 [{0}], {1};", SHARED, WORD, meaning="create_signal"),
    "arrive": effect("mbarrier.arrive.shared.b64 _, [{0}];", SHARED, meaning="arrive"),
    "expect_bytes": effect(
        "mbarrier.arrive.expect_tx.shared.b64 _, [{0}], {1};",
        SHARED,
        WORD,
        meaning="arrive",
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
    "publish_to_copy_engine": effect("fence.proxy.async.shared::cta;"),
    # The same for bytes that are read once, which then leave the rest of the cache in place.
    "stream_bulk": effect(
        "{{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0; "
        + (_COPY_BULK + ".L2::cache_hint [{0}], [{1}], {2}, [{3}], once; }}"),
        *(SHARED, GLOBAL, WORD, SHARED),
        meaning="copy_bulk",
    ),
    "copy_bulk": effect(
        _COPY_BULK + " [{0}], [{1}], {2}, [{3}];",
        SHARED,
        GLOBAL,
        WORD,
        SHARED,
        meaning="copy_bulk",
    ),
}


def _b(lane: Any, slot: Any) -> tuple[Any, Any]:
    return lane % 4 * 2 + slot % 2 + slot // 2 * 8, lane // 4


def _mma(dtype: DType) -> Matrix:
    spelling = Assembly(f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {{r}}, {{1}}, {{2}}, {{0}};")
    return matrix_record(
        f"mma.m16n8k16.{dtype}", spelling, dtype, (16, 8, 16), (8, 4, 4), (rows_of_sixteen, _b, rows_of_sixteen)
    )


def nvidia(name: str) -> Target:
    kibibytes, processors, bandwidth, flops = CHIPS[name]
    generation = int(name.removeprefix("sm_"))
    records: dict[str, Any] = (
        _AMPERE | (_SINCE_HOPPER if generation >= 90 else {}) | (hopper.RECORDS if generation == 90 else {})
    )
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
