"""The probes that measure a device's limits."""

import numpy as np
import pytest

from treadle.bench import limits
from treadle.bench.probes import Read
from treadle.manifest.listing import listing_of
from treadle.runtime import open_device, trace_schedule
from treadle.targets import Module, find_target


def test_the_read_probe_reads_every_word_that_it_counts(kind_of_device):
    device = open_device(kind_of_device)
    probe = Read(device.target, 4, 0 if device.target.is_gpu else 512)
    words = np.random.default_rng(0).integers(0, 2**32, probe.per_step * 2 * 3 // 4, np.uint32)
    results = np.empty(2 * probe.threads, np.uint32)
    run = limits.launch(device, probe, device.upload(words), 2, 3)
    device.read(run().address, results)
    assert np.bitwise_xor.reduce(results) == np.bitwise_xor.reduce(words)


@pytest.mark.parametrize(
    ("target", "probe", "options", "instruction", "count"),
    [
        ("x86-avx512", limits.Multiply, (False,), "vfmadd", 128),
        ("x86-avx512", limits.Multiply, (True,), "vpdpbusd", 128),
        ("x86-avx2", limits.Multiply, (True,), "vpmaddubsw", 64),
        ("sm_90", limits.Multiply, (False,), "fma.rn.f32", 512),
        ("sm_90", limits.Multiply, (True,), "dp4a", 512),
        ("sm_80", limits.WaveMatrix, (), "mma.sync", 8),
        ("sm_90", limits.WarpgroupMatrix, (), "wgmma.mma_async", 4),
    ],
)
def test_the_compiler_drops_none_of_a_probes_arithmetic(target, probe, options, instruction, count):
    chip = find_target(target)
    text = listing_of(Module.of(trace_schedule(probe(chip, *options), chip), chip)).binary().decode()
    assert text.count(instruction) >= count


def test_probes_follow_each_work_and_the_best_median_counts(monkeypatch):
    order = []

    def taking(name, *seconds):
        remaining = iter(seconds)
        return lambda: order.append(name) or next(remaining)

    monkeypatch.setattr(limits, "wall_seconds", lambda work: work())
    monkeypatch.setattr(limits, "_trials", lambda *_: [(taking("a", 1, 10, 10), 100), (taking("b", 4, 9, 3), 80)])
    assert limits.read_beside(open_device("cpu"), [taking("work", 7, 1, 5)] * 3) == (5, 20)
    assert order == ["work", "a", "b"] * 3
