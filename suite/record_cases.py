"""One case for each instruction record of a device's target: the device must do what the record's meaning says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest

from treadle import lang
from treadle.lang import DType, Instruction, Pointer, Target, Value, bf16, f16, f32, i32, u8, u32, u64
from treadle.lang.chip import fragment_places
from treadle.lang.rings import AsyncRing, Ring
from treadle.runtime import open_device
from treadle.runtime.device import Device, Step
from treadle.suite.cases import per_device
from treadle.targets import find_target

Check = Callable[[Device, np.random.Generator], None]
_WAVES = 4


def launch(device: Device, body: Callable[[], None], threads: int = 1, blocks: int = 1, **arrays: np.ndarray) -> None:
    """Runs `body` with each array as the pointer of its name, and copies the arrays back."""

    def kernel() -> None:
        lang.await_predecessor()
        body()

    (function,) = device.load([lang.trace("record_case", kernel, device.target, threads)])
    buffers = {name: device.upload(array) for name, array in arrays.items()}
    arguments = [(None, buffers[name].address) for name in function.parameters]
    device.program([Step(function, blocks, arguments)]).run([])
    for name, array in arrays.items():
        device.read(buffers[name].address, array)


def _random(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    if dtype.is_float:  # Sums of products of these are exact in any order.
        return (random.integers(-64, 65, shape) / 8).astype(dtype.numpy)
    return random.integers(0, 256, (*shape[:-1], shape[-1] * dtype.size), np.uint8).view(dtype.numpy)


def _own(name: str, dtype: DType, lanes: int) -> Pointer:
    """This thread's vector in an array."""
    return lang.pointer(name, dtype) + (lang.block_index() * lang.block_threads() + lang.thread_index()) * lanes


def _check_meaning(
    record: Instruction, device: Device, random: np.random.Generator, limit: Any = None, tolerance: float = 0
) -> None:
    """`limit` brings the last operand into the range that the record is defined on."""
    assert record.result is not None
    wave, (dtype, lanes) = device.target.wave, record.result
    operands = [_random(random, kind, (2 * _WAVES, wave, count)) for kind, count in record.operands]
    if limit:
        operands[-1] = limit(operands[-1])
    machine = [None] * record.effects
    expected = np.array([record.meaning(*machine, *of_wave) for of_wave in zip(*operands)])
    found = np.zeros((2 * _WAVES, wave, lanes), dtype.numpy)

    def body() -> None:
        values = [_own(f"in{place}", *kind).load(kind[1]) for place, kind in enumerate(record.operands)]
        _own("out", dtype, lanes).store(lang.run(record, *values))

    threads = _WAVES * wave if device.target.is_gpu else 1
    inputs = {f"in{place}": operand for place, operand in enumerate(operands)}
    launch(device, body, threads, 2 * _WAVES * wave // threads, out=found, **inputs)
    np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), rtol=tolerance)


def _plain(word: str, device: Device, random: np.random.Generator, **options: Any) -> None:
    _check_meaning(device.target.records[word], device, random, **options)


def _shuffle_xor(device: Device, random: np.random.Generator) -> None:
    for bit in range(device.target.wave.bit_length() - 1):
        _check_meaning(device.target.records["shuffle_xor"](1 << bit), device, random)


def _hold(device: Device, random: np.random.Generator) -> None:
    _check_meaning(device.target.records["hold"](f32, 8), device, random)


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
    threads, steps = _WAVES * device.target.wave, 11

    def body(team: int) -> None:
        first = lang.thread_index() // team * team
        source, member = lang.pointer("source", u32) + first * 4, lang.thread_index() - first
        ring = make_ring(lambda step: source + step * threads * 4, steps, 16 * team, 3, per_wave=team < threads)
        ring.start()
        for step in lang.loop(steps):
            with ring.take(step) as data:
                piece = (data.cast(u32) + (team - 1 - member) * 4).load(4)
                (_own("out", u32, 4) + step * threads * 4).store(piece)

    for team in (threads, device.target.wave):
        source = _random(random, u32, (steps, threads // team, team, 4))
        found = np.zeros_like(source)
        launch(device, partial(body, team), threads, source=source, out=found)
        np.testing.assert_array_equal(found, source[:, :, ::-1])


def _warpgroup(device: Device, random: np.random.Generator) -> None:
    for dtype, columns in ((f16, 8), (f16, 128), (bf16, 64)):
        _check_warpgroup(device, random, dtype, columns)


def _check_warpgroup(device: Device, random: np.random.Generator, dtype: DType, columns: int) -> None:
    """C[64, columns] += A[64, 64] B[columns, 64]^T in four steps, with B's 128-byte rows swizzled."""
    records, matrix = device.target.records, device.target.matrices[dtype]
    a, b = _random(random, dtype, (64, 64)), _random(random, dtype, (columns, 64))
    c = _random(random, f32, (64, columns))
    expected = c + a.astype(np.float64) @ b.astype(np.float64).T
    a_rows, a_depths = fragment_places(matrix.a, 32, 8)
    c_rows, c_columns = fragment_places(matrix.a, 32, columns // 2)
    a_fragments = np.ascontiguousarray(a.reshape(4, 16, 4, 16).transpose(2, 0, 1, 3)[:, :, a_rows, a_depths])
    sums = np.ascontiguousarray(c.reshape(4, 16, columns)[:, c_rows, c_columns])

    def body() -> None:
        tile, hold = lang.shared(u8, columns * 128, 1024), records["hold"](f32, columns // 2)
        for piece in lang.loop(lang.thread_index(), columns * 8, 128):
            data = (lang.pointer("b", u32) + piece * 4).load(4)
            (tile + (piece ^ piece >> 3 & 7) * 16).cast(u32).store(data)
        lang.run("publish_to_copy_engine")
        lang.barrier()
        fragments = [(_own("a", dtype, 8) + step * 128 * 8).load(8) for step in range(4)]
        fragments = [lang.run(records["hold"](dtype, 8), fragment) for fragment in fragments]
        total: Value = lang.run(hold, _own("sums", f32, columns // 2).load(columns // 2))
        lang.run("warpgroup_fence")
        for step, fragment in enumerate(fragments):
            descriptor = ((tile + 32 * step).address.view(u64) & 0x3FFFF) >> 4 | 1 << 16 | 64 << 32 | 1 << 62
            total = lang.run(records["warpgroup_multiply"](dtype, columns), total, fragment, descriptor)
        lang.run("warpgroup_commit")
        lang.run(records["warpgroup_await"](0))
        _own("sums", f32, columns // 2).store(lang.run(hold, total))

    launch(device, body, 128, a=a_fragments, b=b, sums=sums)
    np.testing.assert_array_equal(sums, expected.reshape(4, 16, columns)[:, c_rows, c_columns])


def _load_matrices(device: Device, random: np.random.Generator) -> None:
    """The instruction must give each lane its part of a B operand, for B stored either way round."""
    matrix, source = device.target.matrices[f16], _random(random, f16, (4, 8, 8))
    depths, columns = fragment_places(matrix.b, 32, 8)
    for turned in (False, True):
        found = np.zeros((32, 8), np.float16)

        def body() -> None:
            row = lang.shared(f16, 256) + 8 * lang.thread_index()
            row.store(_own("source", f16, 8).load(8))
            lang.barrier()
            _own("out", u32, 4).store(lang.run(device.target.records["load_matrices"](turned), row.address))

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
        _own("out", i32, 1).store(lang.pointer("source", i32)[mirrored] + 1)

    (function,) = device.load([lang.trace("record_case", body, device.target, threads)])
    start = random.integers(0, 1000, blocks * threads, np.int32)
    buffers, found = [device.upload(start), device.upload(np.zeros_like(start))], np.zeros_like(start)
    arguments = [[((turn + (name == "out")) % 2, 0) for name in function.parameters] for turn in range(launches)]
    device.program([Step(function, blocks, each) for each in arguments]).run([buffer.address for buffer in buffers])
    device.read(buffers[0].address, found)
    np.testing.assert_array_equal(found, start + launches)


def _set_registers(device: Device, random: np.random.Generator) -> None:
    """One group of waves takes the registers that another gives up, and both keep their values."""
    source = _random(random, i32, (384,))
    found = np.zeros_like(source)

    def body() -> None:
        value, record = _own("source", i32, 1).load(), device.target.records["set_registers"]
        with lang.when(lang.wave_index() < 4):
            lang.run(record(88, False))
            _own("out", i32, 1).store(value)
        with lang.otherwise():
            lang.run(record(208, True))
            _own("out", i32, 1).store(value + 1)

    launch(device, body, 384, source=source, out=found)
    np.testing.assert_array_equal(found, source + (np.arange(384) >= 128))


def _harmless(word: str, device: Device, random: np.random.Generator) -> None:
    """A hint: the kernel must run on past it."""
    source = _random(random, i32, (device.target.wave,))
    found = np.zeros_like(source)

    def body() -> None:
        value = _own("source", i32, 1).load()
        lang.run(word)
        _own("out", i32, 1).store(value)

    launch(device, body, device.target.wave, source=source, out=found)
    np.testing.assert_array_equal(found, source)


def _for_each(check: Check, words: str) -> dict[str, Check]:
    return dict.fromkeys(words.split(), check)


#: A record that only computes, for any operands, needs no entry.
_CHECKS: dict[str, Check] = {
    "shuffle_xor": _shuffle_xor,
    "look_up": partial(_plain, "look_up", limit=lambda indices: indices & 15),
    "permute_nibbles": partial(_plain, "permute_nibbles", limit=lambda selector: selector & 0x7777),
    "permute_bytes": partial(_plain, "permute_bytes", limit=lambda selector: selector & 0x07070707),
    # The manuals allow two units in the last place, and NumPy's own result may be one off.
    "exp2": partial(_plain, "exp2", limit=lambda x: x * 19 - 30, tolerance=3 * 2.0**-23),
    "hold": _hold,
    "set_registers": _set_registers,
    "load_matrices": _load_matrices,
    "pause": partial(_harmless, "pause"),
    **_for_each(_async_ring, "copy_async commit_copies await_copies"),
    **_for_each(_ring, "copy_bulk create_signal arrive expect_bytes await_signal publish_to_copy_engine"),
    **_for_each(_dependent_launches, "release_successor await_predecessor"),
    **_for_each(_warpgroup, "warpgroup_multiply warpgroup_fence warpgroup_commit warpgroup_await"),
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
        _check_meaning(record, device, random)
    else:
        pytest.fail(f"the record {word!r} of {target.name} has no case: add one to {__name__}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    per_device(metafunc, "word", lambda facts: {word: word for word in record_words(find_target(facts.target))})


def test_record(device: str, word: str, seed: int) -> None:
    check_record(open_device(device), word, seed)
