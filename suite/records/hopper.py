"""Checks of the records that only sm_90 has: the warpgroup's matrix instruction, boxes and clusters."""

from functools import partial
from itertools import product

import ml_dtypes
import numpy as np

from treadle import lang
from treadle.lang import BoxMap, DType, Pointer, Tile, Value, bf16, f16, f32, i32, u8, u32, u64, warpgroup
from treadle.lang.chip import fragment_places
from treadle.runtime.device import Device
from treadle.suite.records.launching import Check, check_meaning, for_each, launch, own, random_values

_KINDS = {"f16": "e", "bf16": bf16.numpy, "int8": "b", "fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}


def _swizzled(piece: Value) -> Value:
    """Where a piece of 16 bytes lies, in bytes, among rows of eight pieces."""
    return (piece ^ piece >> 3 & 7) * 16


def _shared_rows(name: str, rows: int) -> Pointer:
    """An array of 128-byte rows, swizzled into shared memory for the matrix unit."""
    tile = lang.shared(u8, rows * 128, 1024)
    for piece in lang.loop(lang.thread_index(), rows * 8, lang.block_threads()):
        (tile + _swizzled(piece)).cast(u32).store((lang.pointer(name, u32) + piece * 4).load(4))
    lang.run("publish_to_copy_engine")
    lang.barrier()
    return tile


def _as_sums(device: Device, matrix: np.ndarray) -> np.ndarray:
    """[64, columns], as the lanes of four waves hold it."""
    rows, columns = fragment_places(device.target.matrices[f16].a, 32, matrix.shape[1] // 2)
    return np.ascontiguousarray(matrix.reshape(4, 16, -1)[:, rows, columns])


def _hold(device: Device, random: np.random.Generator) -> None:
    check_meaning(device.target.records["hold"](f32, 8), device, random)


def _set_registers(device: Device, random: np.random.Generator) -> None:
    """One group of waves takes the registers that another gives up, and both keep their values."""
    source = random_values(random, i32, (384,))
    found = np.zeros_like(source)

    def body() -> None:
        value, record = own("source", i32, 1).load(), device.target.records["set_registers"]
        with lang.when(lang.wave_index() < 4):
            lang.run(record(88, False))
            own("out", i32, 1).store(value)
        with lang.otherwise():
            lang.run(record(208, True))
            own("out", i32, 1).store(value + 1)

    launch(device, body, 384, source=source, out=found)
    np.testing.assert_array_equal(found, source + (np.arange(384) >= 128))


def _warpgroup(device: Device, random: np.random.Generator) -> None:
    for dtype, columns in ((f16, 8), (f16, 128), (bf16, 64)):
        _check_warpgroup(device, random, dtype, columns)


def _check_warpgroup(device: Device, random: np.random.Generator, dtype: DType, columns: int) -> None:
    """C[64, columns] += A[64, 64] B[columns, 64]^T in four steps, with B's 128-byte rows swizzled."""
    records, matrix = device.target.records, device.target.matrices[dtype]
    a, b = random_values(random, dtype, (64, 64)), random_values(random, dtype, (columns, 64))
    c = random_values(random, f32, (64, columns))
    expected = c + a.astype(np.float64) @ b.astype(np.float64).T
    a_rows, a_depths = fragment_places(matrix.a, 32, 8)
    a_fragments = np.ascontiguousarray(a.reshape(4, 16, 4, 16).transpose(2, 0, 1, 3)[:, :, a_rows, a_depths])
    sums = _as_sums(device, c)

    def body() -> None:
        tile, hold = _shared_rows("b", columns), records["hold"](f32, columns // 2)
        fragments = [(own("a", dtype, 8) + step * 128 * 8).load(8) for step in range(4)]
        fragments = [lang.run(records["hold"](dtype, 8), fragment) for fragment in fragments]
        total: Value = lang.run(hold, own("sums", f32, columns // 2).load(columns // 2))
        lang.run("warpgroup_fence")
        for step, fragment in enumerate(fragments):
            descriptor = ((tile + 32 * step).address.view(u64) & 0x3FFFF) >> 4 | 1 << 16 | 64 << 32 | 1 << 62
            total = lang.run(records["warpgroup_multiply"](dtype, columns), total, fragment, descriptor)
        lang.run("warpgroup_commit")
        lang.run(records["warpgroup_await"](0))
        own("sums", f32, columns // 2).store(lang.run(hold, total))

    launch(device, body, 128, a=a_fragments, b=b, sums=sums)
    np.testing.assert_array_equal(sums, _as_sums(device, expected))


def _tiles(device: Device, random: np.random.Generator) -> None:
    for turned in product((False, True), (False, True)):
        _check_tiles(device, random, ("f16", "f16"), 128, turned, True)
    _check_tiles(device, random, ("bf16", "bf16"), 64, (False, True), False)
    for kinds, adds in product([("int8", "int8"), *product(("fp8", "bf8"), ("fp8", "bf8"))], (False, True)):
        _check_tiles(device, random, kinds, 48, (False, False), adds)


def _check_tiles(
    device: Device,
    random: np.random.Generator,
    kinds: tuple[str, str],
    columns: int,
    turned: tuple[bool, bool],
    adds: bool,
) -> None:
    """The same with A in shared memory too. Sums of 8-bit floats stay below 2^12, where the unit keeps every bit."""
    depth, (dtype, most) = 64 if kinds[0].endswith("16") else 128, (i32, 127) if kinds[0] == "int8" else (f32, 4)
    a, b, c = (random.integers(-most, most + 1, shape) for shape in ((64, depth), (columns, depth), (64, columns)))
    sums = _as_sums(device, c.astype(dtype.numpy))

    def body() -> None:
        tiles = [Tile(_shared_rows(name, rows).cast(f16), 64) for name, rows in (("a", 64), ("b", columns))]

        def descriptor(side: int, step: int) -> Value:
            return tiles[side].descriptor(16 * step) if turned[side] else tiles[side].descriptor(0, 16 * step)

        place, steps = own("sums", dtype, columns // 2), [(descriptor(0, i), descriptor(1, i)) for i in range(4)]
        total = warpgroup.multiply_tiles(warpgroup.held(place.load(columns // 2)), steps, kinds, turned, adds)
        warpgroup.wait()
        place.store(warpgroup.held(total))

    lying = (
        np.ascontiguousarray(x.reshape(-1, 64, 64).swapaxes(1, 2) if is_turned else x).astype(_KINDS[kind])
        for x, kind, is_turned in zip((a, b), kinds, turned)
    )
    launch(device, body, 128, 1, sums=sums, **dict(zip("ab", lying)))
    np.testing.assert_array_equal(sums, _as_sums(device, c * adds + a @ b.T))


def _boxes(device: Device, random: np.random.Generator) -> None:
    """Boxes of 2 layers of 8 rows, from inside an array and over each of its edges. Its rows have gaps between them."""
    for size in (1, 2):
        array, width = random.integers(1, 256, (2, 3, 13, 208), np.uint8), 128 // size
        corners = np.array([[0, 0, 0, 0], [16, 3, 1, 1], [width, 8, 2, 1], [0, 16, 0, 0], [16, 0, 0, 2]], np.int32)
        found = np.ones((len(corners), 2, 8, 128), np.uint8)

        def body() -> None:
            corner = list((lang.pointer("corners", i32) + 4 * lang.block_index()).load(4))
            with lang.when(lang.thread_index() == 0):
                lang.prefetch_map("array")
                lang.prefetch_boxes("array", [(corner, 0)])
            ring = lang.BoxRing("array", lambda step: [(corner, 0)], 1, found[0].size, 1)
            ring.start()
            own("out", u32, 4).store(
                (ring.acquire(lang.as_value(0)) + _swizzled(lang.thread_index())).cast(u32).load(4)
            )

        box = BoxMap._make([array, size, 198 // size, 13, 3, 2, *array.strides[2::-1], 8, 2])
        launch(device, body, 128, len(corners), array=box, corners=corners, out=found)
        padded = np.pad(array[..., :198], [(0, 2), (0, 2), (0, 16), (0, 128)])
        for own_box, (column, row, layer, stack) in zip(found, corners):
            np.testing.assert_array_equal(own_box, padded[stack, layer:, row:, size * column :][:2, :8, :128])


def _clusters(device: Device, random: np.random.Generator) -> None:
    """In each of two clusters, thread t of block b sends to block t % blocks, which files it under b."""

    def body(blocks: int, lanes: int) -> None:
        inbox, thread = lang.Inbox(blocks, 96 * lanes), lang.thread_index()
        place = thread - thread % blocks + lang.block_index() % blocks
        inbox.send(thread % blocks, place * lanes, own("source", f32, lanes).load(lanes))
        own("out", f32, lanes).store((inbox.receive(96 * lanes) + thread * lanes).load(lanes))

    for blocks, lanes in (2, 1), (3, 2), (16, 4):
        source = random_values(random, f32, (2, blocks, 96 // blocks, blocks, lanes))
        found = np.zeros_like(source)
        launch(device, partial(body, blocks, lanes), 96, 2 * blocks, source=source, out=found)
        np.testing.assert_array_equal(found, source.swapaxes(1, 3))


CHECKS: dict[str, Check] = {
    "hold": _hold,
    "set_registers": _set_registers,
    "warpgroup_multiply_tiles": _tiles,
    **for_each(_warpgroup, "warpgroup_multiply warpgroup_fence warpgroup_commit warpgroup_await"),
    **for_each(_boxes, "copy_box prefetch_box prefetch_map"),
    **for_each(_clusters, "cluster_barrier in_block send"),
}
