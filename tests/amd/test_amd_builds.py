"""Every op of the manifest builds for AMD, uses the matrix units, and stays within registers and shared memory."""

import re
from itertools import product

import pytest

from treadle.manifest import Call, read_manifest
from treadle.runtime.device import trace_schedule
from treadle.targets import Module, compile_all, find_target

#: Each target with its chip's shared memory for a block, in KiB.
TARGETS = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "gfx1151": 64, "gfx1201": 64, "gfx1250": 320}
ENTRIES = read_manifest().matching(None)
FAMILIES = [(1, "vector"), (8, "skinny"), (512, "tiled")]
MATRIX_KERNELS = ("skinny", "tiled", "attend_matrix")


def sizes_of(entry, tokens):
    built = next((build.sizes for build in entry.table.build), entry.shapes[-1])
    return dict.fromkeys(entry.dimensions, 4096) | built | {"m": tokens}


def formats_of(entry):
    return next((build.formats for build in entry.table.build if build.formats), entry.formats) or [None]


def recorded(binary, field):
    """A number below 128 from the object's metadata, which is MessagePack. A larger one reads as 128 or more."""
    return binary[binary.index(b"." + field) + 1 + len(field)]


def faults_of(calls, chip):
    target, modules, faults = find_target(chip), {}, []
    for call in calls:
        for schedule in call.plan(target).schedules:
            if schedule not in modules:
                modules[schedule] = Module.of(trace_schedule(schedule, target), target), call
    assert modules
    binaries = compile_all(module for module, _ in modules.values())
    for schedule, (module, call) in modules.items():
        where = f"{call}: {module.name}, {getattr(schedule, 'tiling', '')}"
        for field in (b"vgpr_spill_count", b"private_segment_fixed_size"):
            if recorded(binaries[module.key], field):
                faults.append(f"{where} has a {field.decode()}")
        if module.shared_bytes > TARGETS[chip] << 10:
            faults.append(f"{where} needs {module.shared_bytes} bytes of shared memory")
    return faults


@pytest.mark.parametrize("chip", TARGETS)
def test_every_op_builds_without_spills(chip):
    """The ops take turns at the families, starting from another on each target."""
    calls = []
    for turn, entry in enumerate(ENTRIES, list(TARGETS).index(chip)):
        tokens, route = FAMILIES[turn % len(FAMILIES)]
        route = route if route in entry.routes else None
        calls.append(Call(entry, sizes_of(entry, tokens), formats_of(entry)[0], entry.dtypes[0], route=route))
    assert faults_of(calls, chip) == []


@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize(
    ("op", "format", "tokens", "route"),
    [
        ("matmul", "q4_0", 8, "skinny"),
        ("matmul", "bf16", 512, "tiled"),
        ("attention", "bf16", 1, "skinny"),
        ("attention", "f16", 512, "tiled"),
    ],
)
def test_skinny_and_tiled_kernels_use_the_matrix_unit(chip, op, format, tokens, route):
    entry, target = read_manifest().entry(op), find_target(chip)
    plan = Call(entry, sizes_of(entry, tokens), format, "f32", route=route).plan(target)
    (schedule,) = (schedule for schedule in plan.schedules if schedule.name in MATRIX_KERNELS)
    assembly = Module.of(trace_schedule(schedule, target), target).assembly()
    assert ("\tv_mfma_f32" if target.wave == 64 else "\tv_wmma_f32") in assembly
    assert re.search(r"\.private_segment_fixed_size: 0\n", assembly)


def every_call(entry):
    formats = entry.formats if entry.name in ("matmul", "attention") else formats_of(entry)
    heads = [{"d": size} for size in (64, 128, 256)] if entry.name == "attention" else [{}]
    for format, head, tokens in product(formats, heads, (1, 8, 32, 512) if entry.routes else (8,)):
        yield Call(entry, sizes_of(entry, tokens) | head, format, entry.dtypes[0])
    for variant, (tokens, _) in product(entry.variants, FAMILIES[::2]):
        yield Call(entry, sizes_of(entry, tokens), formats_of(entry)[0], entry.dtypes[0], variant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", TARGETS)
def test_every_format_and_variant_builds_without_spills(chip):
    assert faults_of([call for entry in ENTRIES for call in every_call(entry)], chip) == []


@pytest.mark.parametrize("chip", TARGETS)
def test_every_family_serves_every_format(chip):
    entry = read_manifest().entry("matmul")
    for format, (tokens, route), precision in product(entry.formats, FAMILIES, (None, "exact")):
        call = Call(entry, {"m": tokens, "n": 48, "k": 256}, format, "f32", route=route, precision=precision)
        assert call.plan(chip).routes[0].family == route
