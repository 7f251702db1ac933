"""What only sm_90 has here: the warpgroup's matrix instruction, boxes and clusters. Meanings follow the PTX manual."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from treadle.lang import DType, Instruction, f32, i32, u64
from treadle.lang.chip import Assembly, Machine, add_to_fragments, gather_matrix
from treadle.lang.types import map_address
from treadle.targets.ptx import SHARED, WORD, effect, rows_of_sixteen

#: The matrix unit's operands: PTX's name for each, and NumPy's.
_OPERANDS = {
    "f16": ("f16", "float16"),
    "bf16": ("bf16", "bfloat16"),
    "int8": ("s8", "int8"),
    "fp8": ("e4m3", "float8_e4m3fn"),
    "bf8": ("e5m2", "float8_e5m2"),
}
MAP, CORNER, DESCRIPTOR = (map_address, 1), (i32, 4), (u64, 1)


def _read_tile(machine: Machine, descriptor: np.ndarray, kind: str, lines: np.ndarray, turned: bool) -> np.ndarray:
    """[depths, lines] of an operand in shared memory, as float64.

    The descriptor names 32 bytes of each of some rows of 128, whose 16-byte pieces are swizzled by the row.
    If `turned`, each depth is such a row, and the descriptor also holds the distance between panels of 64 lines.
    """
    import ml_dtypes  # noqa: F401  It gives NumPy the narrow types.

    dtype, start = np.dtype(_OPERANDS[kind][1]), (descriptor[..., :1, :] & 0x3FFF).astype(np.int64) << 4
    start = start[:1] if np.all(start == start.flat[0]) else start  # Waves that share an operand read it once.
    depth, panel = np.arange(32 // dtype.itemsize)[:, None], (int(descriptor.flat[0]) >> 16 & 0x3FFF) << 4
    places = lines // 64 * panel + 2 * (lines % 64) + 128 * depth if turned else 128 * lines + dtype.itemsize * depth
    addresses = start + places
    return machine.read(addresses ^ addresses >> 3 & 0x70, dtype).astype(np.float64)


@cache
def _multiply(dtype: DType, columns: int, turned: bool = False) -> Instruction:
    """Four waves each multiply their own A, laid out as for mma, by one B in shared memory."""

    def meaning(machine: Machine, c: np.ndarray, a: np.ndarray, descriptor: np.ndarray) -> np.ndarray:
        b = _read_tile(machine, descriptor, dtype.name, np.arange(columns), turned)
        return add_to_fragments(c, gather_matrix(a, rows_of_sixteen, (16, 16)) @ b, rows_of_sixteen)

    name, sums = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype}", (f32, columns // 2)
    spelling = Assembly(name + f" {{r}}, {{1}}, {{2}}, 1, 1, 1, {int(turned)};", in_place=True)
    return Instruction(name, spelling, (sums, (dtype, 8), DESCRIPTOR), sums, meaning, effects=True, collective=True)


@cache
def _multiply_tiles(kinds: tuple[str, str], columns: int, turned: tuple[bool, bool], adds: bool = True) -> Instruction:
    """The same, with A's 64 rows in shared memory too. Unless it `adds`, it ignores what the sums held.

    Only 16-bit operands may be turned. The hardware keeps some 14 bits of a sum of 8-bit floats, where this
    meaning keeps them all.
    """

    def meaning(machine: Machine, c: np.ndarray, *descriptors: np.ndarray) -> np.ndarray:
        lines = machine.waves[:, None, None] % 4 * 16 + np.arange(16), np.arange(columns)
        a, b = map(partial(_read_tile, machine), descriptors, kinds, lines, turned)
        return add_to_fragments(c if adds else np.zeros_like(c), a.swapaxes(-1, -2) @ b, rows_of_sixteen)

    is_integer, is_wide = kinds[0] == "int8", kinds[0].endswith("16")
    types = ".".join(["s32" if is_integer else "f32", *(_OPERANDS[kind][0] for kind in kinds)])
    name, sums = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 >> is_wide}.{types}", i32 if is_integer else f32
    flags = ", ".join(str(int(flag)) for flag in [adds, *[1, 1] * (not is_integer), *turned * is_wide])
    spelling, result = Assembly(f"{name} {{r}}, {{1}}, {{2}}, {flags};", in_place=True), (sums, columns // 2)
    return Instruction(name, spelling, (result, DESCRIPTOR, DESCRIPTOR), result, meaning, True, True)


@cache
def _await(pending: int) -> Instruction:
    return effect(f"wgmma.wait_group.sync.aligned {pending};", collective=True)


@cache
def _hold(dtype: DType, lanes: int) -> Instruction:
    """No instruction: it keeps the compiler from moving work on these registers across a wgmma fence or wait."""
    held = (dtype, lanes)
    return Instruction("hold", Assembly("", in_place=True), (held,), held, lambda machine, value: value, effects=True)


@cache
def _set_registers(count: int, more: bool) -> Instruction:
    """Four waves give up registers, or wait to get those that others gave up."""
    return effect(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};", collective=True)


@cache
def _send(lanes: int) -> Instruction:
    text = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{f'.v{lanes}' * (lanes > 1)}.f32"
    return effect(text + " [{0}], {1}, [{2}];", SHARED, (f32, lanes), SHARED, meaning="send")


_COPY_BOX = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"

RECORDS: dict[str, Any] = {
    "set_registers": _set_registers,
    "warpgroup_multiply": _multiply,
    "warpgroup_multiply_tiles": _multiply_tiles,
    "warpgroup_fence": effect("wgmma.fence.sync.aligned;", collective=True),
    "warpgroup_commit": effect("wgmma.commit_group.sync.aligned;", collective=True),
    "warpgroup_await": _await,
    "hold": _hold,
    "prefetch_map": effect("prefetch.tensormap [{0}];", MAP),
    "copy_box": effect(_COPY_BOX + " [{0}], [{1}, {2}], [{3}];", SHARED, MAP, CORNER, SHARED, meaning="copy_box"),
    "prefetch_box": effect("cp.async.bulk.prefetch.tensor.4d.L2.global [{0}, {1}];", MAP, CORNER),
    # It orders the making of signals, and no other memory.
    "cluster_barrier": effect(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;", collective=True
    ),
    "in_block": Instruction(
        "mapa",
        Assembly("mapa.shared::cluster.u32 {r}, {0}, {1};"),
        (SHARED, WORD),
        SHARED,
        lambda machine, *operands: machine.in_block(*operands),
        effects=True,
    ),
    "send": _send,
}
