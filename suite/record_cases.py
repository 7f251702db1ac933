"""One case for each instruction record of a device's target: the device must do what the record's meaning says."""

from functools import partial
from typing import Any

import numpy as np
import pytest

from treadle import lang
from treadle.lang import Instruction, Target, f16, i32, u8, u32
from treadle.lang.chip import fragment_places
from treadle.lang.rings import AsyncRing, Ring
from treadle.runtime import open_device
from treadle.runtime.device import Device, Step
from treadle.suite.cases import per_device
from treadle.suite.records import hopper
from treadle.suite.records.launching import WAVES, Check, check_meaning, for_each, launch, own, random_values
from treadle.targets import find_target


def _plain(word: str, device: Device, random: np.random.Generator, **options: Any) -> None:
    check_meaning(device.target.records[word], device, random, **options)


def _shuffle_xor(device: Device, random: np.random.Generator) -> None:
    for bit in range(device.target.wave.bit_length() - 1):
        check_meaning(device.target.records["shuffle_xor"](1 << bit), device, random)


def _ring(device: Device, random: np.random.Generator) -> None:
    """Copies through rings that wrap several times. Each thread reads bytes that another asked for."""
    _copy_through(lang.ring, device, random)


def _async_ring(device: Device, random: np.random.Generator) -> None:
    def ring(source: Any, steps: int, size: int, slots: int, per_wave: bool) -> Ring:
        return AsyncRing(
            lambda step, offset: source(step).cast(u8) + offset, lang.as_value(steps), size, slots, per_wave
        )

    _copy_through(ring, device, random)


def _copy_through(make_ring: Any, device: Device, random: np.random.Generator) -> None:
    threads, steps = WAVES * device.target.wave, 11

    def body(team: int) -> None:
        first = lang.thread_index() // team * team
        source, member = lang.pointer("source", u32) + first * 4, lang.thread_index() - first
        ring = make_ring(lambda step: source + step * threads * 4, steps, 16 * team, 3, per_wave=team < threads)
        ring.start()
        for step in lang.loop(steps):
            with ring.take(step) as data:
                piece = (data.cast(u32) + (team - 1 - member) * 4).load(4)
                (own("out", u32, 4) + step * threads * 4).store(piece)

    for team in (threads, device.target.wave):
        source = random_values(random, u32, (steps, threads // team, team, 4))
        found = np.zeros_like(source)
        launch(device, partial(body, team), threads, source=source, out=found)
        np.testing.assert_array_equal(found, source[:, :, ::-1])


def _load_matrices(device: Device, random: np.random.Generator) -> None:
    """The instruction must give each lane its part of a B operand, for B stored either way round."""
    matrix, source = device.target.matrices[f16], random_values(random, f16, (4, 8, 8))
    depths, columns = fragment_places(matrix.b, 32, 8)
    for turned in (False, True):
        found = np.zeros((32, 8), np.float16)

        def body() -> None:
            row = lang.shared(f16, 256) + 8 * lang.thread_index()
            row.store(own("source", f16, 8).load(8))
            lang.barrier()
            own("out", u32, 4).store(lang.run(device.target.records["load_matrices"](turned), row.address))

        launch(device, body, 32, source=source, out=found)
        np.testing.assert_array_equal(
            found, (source if turned else source.swapaxes(1, 2)).reshape(32, 8)[depths, columns]
        )


def _dependent_launches(device: Device, random: np.random.Generator) -> None:
    """Each launch reads what another block of the launch before it wrote."""
    blocks, threads, launches = 4, device.target.wave, 8

    def body() -> None:
        lang.await_predecessor()
        mirrored = blocks * threads - 1 - lang.block_index() * threads - lang.thread_index()
        own("out", i32, 1).store(lang.pointer("source", i32)[mirrored] + 1)

    (function,) = device.load([lang.trace("record_case", body, device.target, threads)])
    start = random.integers(0, 1000, blocks * threads, np.int32)
    buffers, found = [device.upload(start), device.upload(np.zeros_like(start))], np.zeros_like(start)
    arguments = [[((turn + (name == "out")) % 2, 0) for name in function.parameters] for turn in range(launches)]
    device.program([Step(function, blocks, each) for each in arguments]).run([buffer.address for buffer in buffers])
    device.read(buffers[0].address, found)
    np.testing.assert_array_equal(found, start + launches)


def _harmless(word: str, device: Device, random: np.random.Generator) -> None:
    """A hint: the kernel must run on past it."""
    source = random_values(random, i32, (device.target.wave,))
    found = np.zeros_like(source)

    def body() -> None:
        value = own("source", i32, 1).load()
        lang.run(word)
        own("out", i32, 1).store(value)

    launch(device, body, device.target.wave, source=source, out=found)
    np.testing.assert_array_equal(found, source)


#: A record that only computes, for any operands, needs no entry.
_CHECKS: dict[str, Check] = {
    "shuffle_xor": _shuffle_xor,
    "look_up": partial(_plain, "look_up", limit=lambda indices: indices & 15),
    "permute_bytes": partial(_plain, "permute_bytes", limit=lambda selector: selector & 0x07070707),
    # The manuals allow two units in the last place, and NumPy's own result may be one off.
    "exp2": partial(_plain, "exp2", limit=lambda x: x * 19 - 30, tolerance=3 * 2.0**-23),
    "load_matrices": _load_matrices,
    "pause": partial(_harmless, "pause"),
    **for_each(_async_ring, "copy_async commit_copies await_copies"),
    **for_each(_ring, "copy_bulk stream_bulk create_signal arrive expect_bytes await_signal publish_to_copy_engine"),
    **for_each(_dependent_launches, "release_successor await_predecessor"),
    **hopper.CHECKS,
}


def record_words(target: Target) -> list[str]:
    return [*target.records, *(f"matrix_{dtype}" for dtype in target.matrices)]


def check_record(device: Device, word: str, seed: int) -> None:
    target, random = device.target, np.random.default_rng(seed)
    matrices = {f"matrix_{dtype}": matrix.instruction for dtype, matrix in target.matrices.items()}
    record = matrices.get(word) or target.records[word]
    if word in _CHECKS:
        _CHECKS[word](device, random)
    elif isinstance(record, Instruction) and not record.effects:
        check_meaning(record, device, random)
    else:
        pytest.fail(f"the record {word!r} of {target.name} has no case: add one to {__name__}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    per_device(metafunc, "word", lambda facts: {word: word for word in record_words(find_target(facts.target))})


def test_record(device: str, word: str, seed: int) -> None:
    check_record(open_device(device), word, seed)
