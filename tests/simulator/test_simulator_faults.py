"""Each planted fault is reported at its line, which is marked `# fault`, and the mended kernel runs."""

from functools import partial

import numpy as np
import pytest

from treadle import lang
from treadle.lang import f16, i32, u8, u64
from treadle.runtime import Step
from treadle.runtime.simulator import KernelFault

THREADS, WORDS = 128, 512


def start(device, body, blocks=1):
    """`data` is written and `empty` is not."""
    (function,) = device.load([lang.trace("planted", body, device.target, THREADS)])
    buffers = {"data": device.upload(np.arange(WORDS, dtype=np.int32)), "empty": device.allocate(4 * WORDS)}
    device.program([Step(function, blocks, [(None, buffers[name].address) for name in function.parameters])]).run([])


def assert_caught(device, kernel, report, blocks=1):
    def body(broken):
        lang.await_predecessor()
        kernel(broken, lang.thread_index(), lang.pointer("data", i32))

    start(device, partial(body, False), blocks)
    with pytest.raises(KernelFault, match=report) as caught:
        start(device, partial(body, True), blocks)
    assert any(__file__ in line and line.endswith("# fault") for line in str(caught.value).splitlines()[1:])


def dropped_tail_mask(broken, thread, data):
    with lang.when(broken or thread < 100):
        data[WORDS - 100 + thread] = 1  # fault


def before_the_start(broken, thread, data):
    data[thread - broken].get()  # fault


def past_a_shared_region(broken, thread, data):
    first, _ = lang.shared(i32, THREADS), lang.shared(i32, THREADS)
    first[thread + broken] = 1  # fault


def misaligned_global(broken, thread, data):
    (data + (2 if broken else 4)).load(4)  # fault


def misaligned_shared(broken, thread, data):
    (lang.shared(i32, 8) + (1 if broken else 2)).store(lang.zeros(i32, 2))  # fault


def unwritten_global(broken, thread, data):
    empty = lang.pointer("empty", i32)
    empty[2 * thread] = 1
    (empty + 2 * thread).load(1 + broken)  # fault


def unwritten_shared(broken, thread, data):
    cells = lang.shared(u8, 4 * THREADS) + 4 * thread
    for byte in range(4 - broken):
        cells[byte] = 1
    cells.cast(i32).load()  # fault


def exchange(meet, partner, broken, thread, data):
    cells = lang.shared(i32, THREADS)
    cells[thread] = thread
    meet[broken]()
    data[thread] = cells[thread ^ partner]  # fault


def overwrite(meet, reader, broken, thread, data):
    cell = lang.shared(i32, 1)
    cell[0] = 1
    lang.barrier()
    with lang.when((thread == reader) | (thread == 5)):
        cell.load()
    meet[broken]()
    with lang.when(thread == 5):
        cell[0] = 2  # fault


def unequal_stores(broken, thread, data):
    lang.shared(i32, 1)[0] = thread // 127 if broken else 3  # fault


def two_writers(broken, thread, data):
    cells = lang.shared(i32, THREADS)
    cells[thread] = 1
    cells[thread ^ 32 * broken] = 2  # fault


def read_during_atomics(broken, thread, data):
    cell = lang.shared(i32, 1)
    cell[0] = 0
    lang.barrier()
    cell.atomic_add(1)
    BLOCK[broken]()
    cell.load()  # fault


def partial_wave(action, broken, thread, data):
    with lang.when(thread < (40 if broken else THREADS)):
        action()  # fault


def barrier_in_some_waves(broken, thread, data):
    with lang.when(thread < (64 if broken else THREADS)):
        lang.barrier()  # fault


def endless_poll(broken, thread, data):
    with lang.repeat():  # fault
        lang.leave(data.synchronised()[1] == 1 + broken)


def async_copy(mistake, broken, thread, data):
    cells = lang.shared(i32, 2 * WORDS)
    for half in (0, WORDS):
        lang.run("copy_async", (cells + half + 4 * thread).address, (data + 4 * thread).address)
        if not (broken and mistake == "commit"):
            lang.run("commit_copies")
    lang.run(lang.target().records["await_copies"](1))
    BLOCK[broken and mistake == "barrier"]()
    cells[WORDS * (broken and mistake == "group") + 4 * (thread ^ 64)].get()  # fault


def copy_over_a_reader(broken, thread, data):
    cells = lang.shared(i32, WORDS)
    (cells + 4 * thread).store(lang.zeros(i32, 4))
    lang.barrier()
    cells[thread].get()
    BLOCK[broken]()
    lang.run("copy_async", (cells + 4 * thread).address, data.address)  # fault


def nothing():
    pass


BLOCK, WAVE = (lang.barrier, lang.wave_barrier), (lang.wave_barrier, nothing)
FAULTS = {
    "dropped tail mask": (dropped_tail_mask, "out of bounds: thread 100 writes 4 bytes .* at byte 2048"),
    "before the start": (before_the_start, "out of bounds: thread 0 reads .* at byte -4"),
    "past a region": (past_a_shared_region, "out of bounds: thread 127 .* shared"),
    "misaligned global": (misaligned_global, "misaligned"),
    "misaligned shared": (misaligned_shared, "misaligned"),
    "unwritten global": (unwritten_global, "unwritten memory: thread 0 reads byte 4 "),
    "unwritten shared": (unwritten_shared, "unwritten memory: thread 0 reads byte 3 "),
    "no block barrier": (partial(exchange, BLOCK, 32), "race: thread 0 reads .* thread 32 wrote"),
    "no wave barrier": (partial(exchange, WAVE, 1), "race: thread 0 reads .* thread 1 wrote"),
    "overwritten by a wave": (partial(overwrite, BLOCK, 70), "race: thread 5 writes .* thread 70 read"),
    "overwritten by a lane": (partial(overwrite, WAVE, 2), "race: thread 5 writes .* wave 0 read"),
    "unequal stores": (unequal_stores, "race"),
    "two writers": (two_writers, "race: thread 0 writes .* thread 32 wrote"),
    "read during atomics": (read_during_atomics, "race: .* updated"),
    "partial shuffle": (partial(partial_wave, lang.wave_index), "only 8 of the 32 lanes of wave 1 reach shfl"),
    "partial wave barrier": (partial(partial_wave, lang.wave_barrier), "only 8 .* a wave barrier"),
    "partial block barrier": (partial(partial_wave, lang.barrier), "only 8 .* a block barrier"),
    "barrier in some waves": (barrier_in_some_waves, "deadlock: only some waves"),
    "endless poll": (endless_poll, "deadlock"),
    "copy not committed": (partial(async_copy, "commit"), "before a wait for the copy"),
    "copy still pending": (partial(async_copy, "group"), "before a wait for the copy"),
    "copy by another wave": (partial(async_copy, "barrier"), "race"),
    "copy over a reader": (copy_over_a_reader, "race: .* read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(simulator, name):
    assert_caught(simulator, *FAULTS[name])


def signal_for(arrivals, thread, meet=lang.barrier):
    signal = lang.shared(u64, 1).address
    with lang.when(thread == 0):
        lang.run("create_signal", signal, arrivals)
    meet()
    return signal


def bulk_copy(mistake, broken, thread, data):
    mistake = broken and mistake
    cells, signal = lang.shared(i32, THREADS), signal_for(1, thread, BLOCK[mistake == "creation"])
    for phase in range(2):
        with lang.when(thread == 0):
            lang.run("expect_bytes", signal, 512 + 16 * (mistake == "bytes"))
            lang.run("copy_bulk", cells.address, data.address, 512, signal)  # fault
        if mistake != "wait" or not phase:
            lang.run("await_signal", signal, phase ^ (mistake == "parity"))  # fault
        cells[thread].get()  # fault
        BLOCK[mistake == "drain"]()


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("creation", "race: thread 32 reads"),
        ("bytes", "deadlock"),
        ("wait", "before a wait for the copy"),
        ("parity", "deadlock"),
        ("drain", "race: thread 0 writes .* wave 1 read"),
    ],
)
def test_a_misused_bulk_copy(hopper, mistake, report):
    assert_caught(hopper, partial(bulk_copy, mistake), report)


def test_one_lane_arrives_for_its_wave_only_after_a_wave_barrier(hopper):
    def kernel(broken, thread, data):
        cells, signal = lang.shared(i32, THREADS), signal_for(4, thread)
        cells[thread] = 1
        WAVE[broken]()
        with lang.when(lang.lane_index() == 0):
            lang.run("arrive", signal)
        lang.run("await_signal", signal, 0)
        cells[thread ^ 64].get()  # fault

    assert_caught(hopper, kernel, "race: thread 1 reads .* thread 65 wrote")


@pytest.mark.parametrize("mistake", ["fill", "reuse"])
def test_wgmma_reads_shared_memory_until_its_wait(hopper, mistake):
    def kernel(broken, thread, data):
        records, tile = hopper.target.records, lang.shared(i32, 256, 1024) + 2 * thread
        tile.store(lang.zeros(i32, 2))
        BLOCK[broken and mistake == "fill"]()
        lang.run(records["warpgroup_multiply"](f16, 8), 0.0, 0.0, 0)  # fault
        lang.run("warpgroup_commit")
        lang.run(records["warpgroup_await"](int(broken)))
        lang.barrier()
        tile.store(lang.zeros(i32, 2) + 1)  # fault
        lang.run(records["warpgroup_await"](0))

    assert_caught(hopper, kernel, "race")


def test_more_blocks_than_fit_cannot_wait_for_each_other(simulator):
    def body():
        lang.await_predecessor()
        count = lang.pointer("data", i32).synchronised()
        count.atomic_add(1)
        with lang.repeat():
            lang.leave(count[0] == 5 * THREADS)

    with pytest.raises(KernelFault, match="deadlock"):
        start(simulator, body, blocks=5)


@pytest.mark.parametrize("access", [lambda data: data[0], lambda data: data.store(1), lambda data: data.atomic_add(1)])
def test_global_memory_is_out_of_reach_before_the_wait_for_the_predecessor(hopper, access):
    def body(access):
        access(lang.pointer("data", i32))
        lang.await_predecessor()

    def allowed(data):
        data.constant().load()
        lang.run("copy_async", lang.shared(i32, 4).address, data.constant().address)

    start(hopper, partial(body, allowed))
    with pytest.raises(KernelFault, match=r"before await_predecessor.*\n.*lambda"):
        start(hopper, partial(body, access))


def test_a_block_must_wait_for_its_predecessor(hopper):
    with pytest.raises(KernelFault, match="no thread has called await_predecessor"):
        start(hopper, lang.barrier)
