"""Targets by name."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from treadle.errors import unknown
from treadle.lang import Target
from treadle.targets import amd, nvidia
from treadle.targets.arm import NEON, arm
from treadle.targets.x86 import AVX2, AVX512, x86

CPU_TARGETS = ("host", "x86-avx2", "x86-avx512", "arm-neon", "portable")
_AVX512_VNNI = AVX512 | {"avx512vnni"}
_HOST_EXTRAS = frozenset(["avxvnni"])


def target_names() -> list[str]:
    return [*CPU_TARGETS, *nvidia.CHIPS, *amd.CHIPS]


def feature_names() -> list[str]:
    """Those of every target, and those that only some machines' "host" has."""
    return sorted(_HOST_EXTRAS.union(*(find_target(name).features for name in target_names())))


@cache
def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _triple(architecture: str) -> str:
    """This machine's triple if it has that architecture, so that the code loads here; otherwise Linux's."""
    here = llvm.get_process_triple()
    return here if here.replace("arm64", "aarch64").startswith(architecture) else f"{architecture}-unknown-linux-gnu"


def _portable() -> Target:
    """Plain vectors of four lanes and no instruction records, for any processor that LLVM knows."""
    triple = llvm.get_process_triple()
    processor = "x86-64-v2" if triple.startswith("x86_64") else "generic"
    return Target("portable", "cpu", (triple, processor, ""), 1, 4, 16, 1 << 21, 8, 80e9, 200e9)


def _host() -> Target:
    features, triple = host_features(), llvm.get_process_triple()
    if features >= AVX2:
        if features >= AVX512:
            chip = x86("host", triple, "x86-64-v4", features & _AVX512_VNNI)
        else:
            chip = x86("host", triple, "x86-64-v3", features & (AVX2 | _HOST_EXTRAS))
        return chip if "sse4a" in features else replace(chip, streams=4)  # Only AMD's have SSE4a.
    if features >= NEON or triple.startswith("arm64-apple"):
        return arm("host", triple, "generic")
    return replace(_portable(), name="host")


@cache
def find_target(name: str) -> Target:
    if name in nvidia.CHIPS:
        return nvidia.nvidia(name)
    if name in amd.CHIPS:
        return amd.amd(name)
    match name:
        case "host":
            return _host()
        case "x86-avx2":
            return x86(name, _triple("x86_64"), "x86-64-v3", AVX2)
        case "x86-avx512":
            return x86(name, _triple("x86_64"), "x86-64-v4", _AVX512_VNNI)
        case "arm-neon":
            return arm(name, _triple("aarch64"), "generic")
        case "portable":
            return _portable()
    raise unknown("target", name, target_names())
