"""x86-64: AVX2 and AVX-512, each with or without VNNI."""

from __future__ import annotations

import numpy as np

from treadle.lang import Instruction, Target, i8, i16, i32, u8
from treadle.lang.chip import Intrinsic
from treadle.targets.meanings import dot_of_bytes, look_up_in_sixteens, neighbour_products

AVX2 = frozenset(["avx", "avx2", "fma", "f16c", "bmi", "bmi2"])
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


def _saturated(numbers: np.ndarray) -> np.ndarray:
    return np.clip(numbers, -32768, 32767).astype(np.int16)


def x86(name: str, triple: str, processor: str, features: frozenset[str]) -> Target:
    lanes = 16 if features >= AVX512 else 8
    words, halves, signed, unsigned = (i32, lanes), (i16, 2 * lanes), (i8, 4 * lanes), (u8, 4 * lanes)

    def spelt(wide: str, narrow: str) -> Intrinsic:
        return Intrinsic((f"llvm.x86.avx512.{wide}.512" if lanes == 16 else f"llvm.x86.avx2.{narrow}") + "({0}, {1})")

    records = {
        "pause": Instruction("pause", Intrinsic("llvm.x86.sse2.pause()"), (), None, lambda machine: None, effects=True),
        "look_up": Instruction(
            "vpshufb", spelt("pshuf.b", "pshuf.b"), (unsigned, unsigned), unsigned, look_up_in_sixteens
        ),
    }
    if features & {"avx512vnni", "avxvnni"}:
        spelling = Intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}({{0}}, {{1}}, {{2}})")
        records["dot_unsigned"] = Instruction("vpdpbusd", spelling, (words, unsigned, signed), words, dot_of_bytes)
    else:
        records |= {
            "multiply_byte_pairs": Instruction(
                "vpmaddubsw",
                spelt("pmaddubs.w", "pmadd.ub.sw"),
                (unsigned, signed),
                halves,
                lambda a, b: _saturated(neighbour_products(a, b, 2)),
            ),
            "multiply_half_pairs": Instruction(
                "vpmaddwd",
                spelt("pmaddw.d", "pmadd.wd"),
                (halves, halves),
                words,
                lambda a, b: neighbour_products(a, b, 2).astype(np.int32),
            ),
        }
        if lanes == 8:
            spelling = Intrinsic("llvm.x86.avx2.psign.b({0}, {1})")
            records["apply_sign"] = Instruction(
                "vpsignb", spelling, (signed, signed), signed, lambda a, b: a * np.sign(b)
            )
    enabled = ",".join(f"+{feature}" for feature in sorted(features))
    return Target(
        name,
        "cpu",
        (triple, processor, enabled),
        wave=1,
        lanes=lanes,
        registers=2 * lanes,
        shared_bytes=1 << 21,
        processors=8,
        bandwidth=80e9,
        flops=8 * lanes * 12e9,
        features=features | {"f16"},
        records=records,
    )
