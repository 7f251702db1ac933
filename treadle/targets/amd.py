"""AMD, from CDNA 2 and RDNA 3 on. docs/amd.md says which source confirms each fact."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from treadle.lang import DType, Instruction, Matrix, Target, f32, i32, u32
from treadle.lang.chip import Intrinsic
from treadle.targets import amd_matrices
from treadle.targets.meanings import dot_of_bytes, exp2_without_subnormals, from_lane, from_partner, pick_bytes

WORD = (u32, 1)


class Family(NamedTuple):
    wave: int
    #: Shared memory (LDS) for one block.
    kibibytes: int
    matrices: Mapping[DType, Matrix]
    #: "bf16" needs a converting instruction. CDNA 2's matrix unit flushes f16 subnormals, and CDNA 3's keeps them.
    features: str


_CDNA2 = Family(64, 64, amd_matrices.CDNA2, "f16")
_CDNA3 = Family(64, 64, amd_matrices.CDNA2, "f16 subnormal-matrix")
_CDNA4 = Family(64, 160, amd_matrices.CDNA4, "f16 bf16")
_RDNA3 = Family(32, 64, amd_matrices.RDNA3, "f16")
_RDNA4 = Family(32, 64, amd_matrices.RDNA4, "f16")
_GFX125 = Family(32, 320, amd_matrices.GFX125, "f16 bf16")

#: The family; and roughly, for the best-known card, processors, bytes and f32 operations a second.
#: As in HIP, a processor is a compute unit on CDNA, and on RDNA a pair of them.
CHIPS = {
    "gfx90a": (_CDNA2, 104, 1.6e12, 23e12),
    "gfx942": (_CDNA3, 304, 5.3e12, 82e12),
    "gfx950": (_CDNA4, 256, 8.0e12, 79e12),
    "gfx1100": (_RDNA3, 48, 0.96e12, 31e12),
    "gfx1101": (_RDNA3, 30, 0.62e12, 19e12),
    "gfx1102": (_RDNA3, 16, 0.29e12, 11e12),
    "gfx1103": (_RDNA3, 6, 0.09e12, 4e12),
    "gfx1150": (_RDNA3, 8, 0.12e12, 6e12),
    "gfx1151": (_RDNA3, 20, 0.25e12, 15e12),
    "gfx1152": (_RDNA3, 4, 0.12e12, 3e12),
    "gfx1153": (_RDNA3, 2, 0.12e12, 1.5e12),
    "gfx1200": (_RDNA4, 16, 0.32e12, 13e12),
    "gfx1201": (_RDNA4, 32, 0.64e12, 24e12),
    "gfx1250": (_GFX125, 256, 19e12, 150e12),
    "gfx1251": (_GFX125, 256, 19e12, 150e12),
}


@cache
def _shuffle_xor(wave: int, mask: int) -> Instruction:
    """The cheapest exchange that reaches the partner. DPP reaches 16 lanes, and `ds_swizzle` 32."""

    def dpp(control: int) -> Intrinsic:
        return Intrinsic(f"llvm.amdgcn.update.dpp.i32(i32 poison, {{0}}, i32 {control}, i32 15, i32 15, i1 true)")

    if mask < 4:
        name, spelling = "quad_perm", dpp(sum((lane ^ mask) << 2 * lane for lane in range(4)))
    elif mask < 16 and wave == 32:
        name, spelling = "row_xmask", dpp(0x160 | mask)
    elif mask < 32:
        name, spelling = "ds_swizzle", Intrinsic(f"llvm.amdgcn.ds.swizzle({{0}}, i32 {mask << 10 | 31})")
    else:
        lane = ("call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)", "call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, {1})")
        steps = (*lane, f"xor {{2}}, {mask}", "shl {3}, 2")
        name, spelling = "ds_bpermute", Intrinsic("llvm.amdgcn.ds.bpermute({4}, {0})", steps)
    return Instruction(name, spelling, (WORD,), WORD, partial(from_partner, mask=mask), collective=True)


def _bytes(words: np.ndarray, dtype: type = np.uint8) -> np.ndarray:
    return np.ascontiguousarray(words).view(dtype)


def _dot(name: str, call: str, codes: type) -> Instruction:
    def meaning(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return dot_of_bytes(total, _bytes(a, codes), _bytes(b, np.int8))

    return Instruction(name, Intrinsic(call), ((i32, 1), WORD, WORD), (i32, 1), meaning)


#: CDNA's dot product takes two operands of one signedness. Later chips let each operand choose.
_SIGNED_DOT = {"dot_signed": _dot("v_dot4_i32_i8", "llvm.amdgcn.sdot4({1}, {2}, {0}, i1 false)", np.int8)}
_MIXED_DOT = {
    "dot_unsigned": _dot("v_dot4_i32_iu8", "llvm.amdgcn.sudot4(i1 false, {1}, i1 true, {2}, {0}, i1 false)", np.uint8)
}


def _records(wave: int) -> dict[str, Any]:
    return {
        "shuffle": Instruction(
            "ds_bpermute",  # It addresses lanes in bytes.
            Intrinsic("llvm.amdgcn.ds.bpermute({3}, {0})", (f"and {{1}}, {wave - 1}", "shl {2}, 2")),
            (WORD, WORD),
            WORD,
            from_lane,
            collective=True,
        ),
        "shuffle_xor": partial(_shuffle_xor, wave),
        "first_lane": Instruction(
            "v_readfirstlane",
            Intrinsic("llvm.amdgcn.readfirstlane.i32({0})"),
            (WORD,),
            WORD,
            lambda value: from_lane(value, np.zeros_like(value)),
            collective=True,
        ),
        "permute_bytes": Instruction(
            "v_perm",
            Intrinsic("llvm.amdgcn.perm({1}, {0}, {2})"),
            (WORD, WORD, WORD),
            WORD,
            lambda low, high, selector: pick_bytes(low, high, _bytes(selector)),
        ),
        "exp2": Instruction(
            "v_exp", Intrinsic("llvm.amdgcn.exp2.f32({0})"), ((f32, 1),), (f32, 1), exp2_without_subnormals
        ),
        **(_SIGNED_DOT if wave == 64 else _MIXED_DOT),
    }


def amd(name: str) -> Target:
    family, processors, bandwidth, flops = CHIPS[name]
    return Target(
        name,
        "amd",
        ("amdgcn-amd-amdhsa", name, f"+wavefrontsize{family.wave}"),
        wave=family.wave,
        lanes=4,
        registers=256,
        shared_bytes=family.kibibytes << 10,
        processors=processors,
        bandwidth=bandwidth,
        flops=flops,
        features=frozenset(family.features.split()),
        records=_records(family.wave),
        matrices=family.matrices,
    )
