"""AArch64 with NEON's dot product."""

from __future__ import annotations

from treadle.lang import Instruction, Target, i8, i32, u8
from treadle.lang.chip import Intrinsic
from treadle.targets.meanings import dot_of_bytes, look_up_in_sixteens

NEON = frozenset(["neon", "dotprod"])

_RECORDS = {
    "dot_signed": Instruction(
        "sdot",
        Intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8({0}, {1}, {2})"),
        ((i32, 4), (i8, 16), (i8, 16)),
        (i32, 4),
        dot_of_bytes,
    ),
    "look_up": Instruction(
        "tbl", Intrinsic("llvm.aarch64.neon.tbl1.v16i8({0}, {1})"), ((u8, 16), (u8, 16)), (u8, 16), look_up_in_sixteens
    ),
    "pause": Instruction("yield", Intrinsic("llvm.aarch64.hint(i32 1)"), (), None, lambda machine: None, effects=True),
}


def arm(name: str, triple: str, processor: str) -> Target:
    return Target(
        name,
        "cpu",
        (triple, processor, "+neon,+dotprod"),
        wave=1,
        lanes=4,
        registers=32,
        shared_bytes=1 << 21,
        processors=8,
        bandwidth=80e9,
        flops=400e9,
        features=NEON | {"f16"},
        records=_RECORDS,
    )
