"""Correct kernels run to the right result, with no report."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from treadle import lang
from treadle.errors import DeviceError, InputError
from treadle.lang import f16, f32, i32, u64
from treadle.lang.chip import fragment_places
from treadle.runtime import Step, open_device
from treadle.runtime.simulator import Simulator
from treadle.suite.records.launching import launch


@pytest.mark.parametrize("threads", [32, 96, 256])
def test_a_reduction_through_shuffles_and_shared_memory(simulator, threads):
    source, sums = np.arange(3 * threads, dtype=np.float32).reshape(3, -1), np.zeros(3, np.float32)

    def body():
        total = lang.across_threads(lang.pointer("source", f32)[lang.block_index() * threads + lang.thread_index()])
        with lang.when(lang.thread_index() == threads - 1):
            lang.pointer("sums", f32)[lang.block_index()] = total

    launch(simulator, body, threads, 3, source=source, sums=sums)
    np.testing.assert_array_equal(sums, source.sum(1))


def test_a_block_may_end_in_part_of_a_wave(simulator):
    found = np.zeros(40, np.int32)

    def body():
        cells, thread = lang.shared(i32, 40), lang.thread_index()
        cells[thread] = thread
        lang.barrier()
        lang.pointer("out", i32)[thread] = cells[39 - thread]

    launch(simulator, body, 40, out=found)
    np.testing.assert_array_equal(found, np.arange(40)[::-1])


def test_a_matrix_instruction_multiplies(simulator):
    matrix, random = simulator.target.matrices[f16], np.random.default_rng(0)
    a, b = (random.integers(-9, 9, (2, *shape)).astype(np.float16) for shape in ((16, 16), (16, 8)))
    found = np.zeros((2, 32, 4), np.float32)

    def body():
        def fragment(name, layout, slots, columns):
            places = (layout(lang.lane_index(), slot) for slot in range(slots))
            start = lang.pointer(name, f16) + lang.wave_index() * 16 * columns
            return lang.join(start[row * columns + column] for row, column in places)

        sums = lang.run(matrix.instruction, 1.0, fragment("a", matrix.a, 8, 16), fragment("b", matrix.b, 4, 8))
        (lang.pointer("out", f32) + lang.thread_index() * 4).store(sums)

    launch(simulator, body, 64, a=a, b=b, out=found)
    np.testing.assert_array_equal(found, (a @ b + 1)[:, *fragment_places(matrix.c, 32, 4)])


def test_atomics_take_turns(simulator):
    counts, words, tickets = np.zeros(5, np.int32), np.array([0, 7], np.int32), np.zeros((3, 128), np.int32)

    def body():
        bins, thread, word = lang.shared(i32, 5), lang.thread_index(), lang.pointer("words", i32)
        with lang.when(thread < 5):
            bins[thread] = 0
        lang.barrier()
        (bins + thread % 5).atomic_add(2)
        lang.barrier()
        with lang.when(thread < 5):
            (lang.pointer("counts", i32) + thread).atomic_add(bins[thread])
        lang.pointer("tickets", i32)[thread] = word.atomic_swap(thread + 1)
        lang.pointer("tickets", i32)[128 + thread] = (word + 1).compare_and_swap(7, 100 + thread)

    launch(simulator, body, 128, counts=counts, words=words, tickets=tickets)
    assert counts.tolist() == [52, 52, 52, 50, 50]
    assert sorted([*tickets[0], words[0]]) == list(range(129))
    assert tickets[1].tolist().count(7) == 1 and words[1] == 100 + tickets[1].tolist().index(7)


def test_blocks_that_fit_at_once_can_wait_for_each_other(simulator):
    found, blocks = np.zeros(4, np.int32), simulator.target.processors

    def body():
        count = lang.pointer("count", i32).synchronised()
        with lang.when(lang.thread_index() == 0):
            count.atomic_add(1)
            with lang.repeat():
                lang.leave(count[0] == blocks)
        lang.barrier()
        lang.pointer("out", i32)[lang.block_index()] = count[0]

    launch(simulator, body, 64, blocks, count=np.zeros(1, np.int32), out=found)
    assert found.tolist() == [4] * 4


@pytest.mark.parametrize("writer", [0, 63])
def test_a_flag_in_shared_memory_orders_waves(simulator, writer):
    found = np.zeros(1, np.int32)

    def body():
        flag, message = lang.shared(i32, 1).synchronised(), lang.shared(i32, 1)
        flag[0] = 0
        lang.barrier()
        with lang.when(lang.thread_index() == 63 - writer):
            with lang.repeat():
                lang.leave(flag[0] == 1)
            lang.pointer("out", i32)[0] = message[0]
        with lang.when(lang.thread_index() == writer):
            message[0] = 42
            flag[0] = 1

    launch(simulator, body, 64, out=found)
    assert found[0] == 42


@pytest.mark.parametrize("producer", [0, 2])
def test_a_producer_wave_feeds_consumer_waves(hopper, producer):
    source, found = np.arange(9 * 32, dtype=np.int32).reshape(9, 32), np.zeros((3, 32), np.int32)

    def body():
        slots, filled, drained = lang.shared(i32, 64), lang.shared(u64, 2), lang.shared(u64, 2)
        with lang.when(lang.thread_index() < 2):
            lang.run("create_signal", (filled + lang.thread_index()).address, 1)
            lang.run("create_signal", (drained + lang.thread_index()).address, 64)
        lang.barrier()
        total = lang.variable(0)
        for step in lang.loop(9):
            slot, parity = step % 2, step // 2 % 2
            with lang.when(lang.thread_index() == 32 * producer):
                lang.run("await_signal", (drained + slot).address, parity ^ 1)
                lang.run("expect_bytes", (filled + slot).address, 128)
                row = lang.pointer("source", i32) + step * 32
                lang.run("copy_bulk", (slots + slot * 32).address, row.address, 128, (filled + slot).address)
            with lang.when(lang.wave_index() != producer):
                lang.run("await_signal", (filled + slot).address, parity)
                total += slots[slot * 32 + lang.lane_index()] * step + slots[slot * 32]
                lang.run("arrive", (drained + slot).address)
        lang.pointer("out", i32)[lang.thread_index()] = total

    launch(hopper, body, 96, source=source, out=found)
    expected = np.arange(9) @ source + source[:, 0].sum()
    np.testing.assert_array_equal(found, [expected * (wave != producer) for wave in range(3)])


def test_threads_may_use_different_allocations(simulator):
    a, b = np.zeros(32, np.int32), np.ones(32, np.int32)

    def body():
        chosen = lang.choose_pointer(lang.thread_index() < 8, lang.pointer("a", i32), lang.pointer("b", i32))
        (chosen + 10**6).prefetch()
        chosen[lang.thread_index()] += 5

    launch(simulator, body, 32, a=a, b=b)
    assert (a.tolist(), b.tolist()) == ([5] * 8 + [0] * 24, [1] * 8 + [6] * 24)


def test_the_fault_word_reaches_the_host(simulator):
    def body():
        lang.await_predecessor()
        lang.pointer("fault", i32)[0] = 1

    (function,) = simulator.load([lang.trace("bad_index", body, simulator.target, 32)])
    simulator.program([Step(function, 1, [(None, simulator.fault_address)])]).run([])
    with pytest.raises(InputError, match="out of range"):
        simulator.synchronize()
    simulator.synchronize()


def test_memory_reads_as_nan_until_written_and_goes_with_its_buffer(simulator):
    buffer, found = simulator.allocate(16), np.zeros(4, np.float32)
    simulator.write(buffer.address + 4, np.ones(2, np.float32))
    simulator.read(address := buffer.address, found)
    np.testing.assert_array_equal(found, [np.nan, 1, 1, np.nan])
    assert address % 256 == 0
    del buffer
    gc.collect()
    with pytest.raises(DeviceError, match="live allocation"):
        simulator.read(address, found)


def test_a_cpu_target_is_refused():
    with pytest.raises(InputError, match="use cpu:portable"):
        open_device("sim:portable")


def test_waves_of_64_with_no_asynchronous_copies():
    device = Simulator("sm_80")
    records = {word: device.target.records[word] for word in ("shuffle", "shuffle_xor")}
    device.target = replace(device.target, wave=64, records=records)
    source, found = np.arange(5 * 512, dtype=np.int32).reshape(5, 512), np.zeros(128, np.int32)

    def body():
        ring, total = lang.ring(lambda step: lang.pointer("source", i32) + step * 512, 5, 2048, 2), lang.variable(0)
        ring.start()
        for step in lang.loop(5):
            with ring.take(step) as data:
                total += lang.across_lanes(data.cast(i32)[lang.thread_index()]) * step
        lang.pointer("out", i32)[lang.thread_index()] = total

    launch(device, body, 128, source=source, out=found)
    np.testing.assert_array_equal(found, (np.arange(5) @ source[:, :128]).reshape(2, 64).sum(1).repeat(64))


def test_each_warpgroup_may_have_its_own_b(hopper):
    found = np.zeros((2, 128, 4), np.float32)

    def body():
        records, group = hopper.target.records, lang.thread_index() // 128
        (lang.shared(f16, 1024, 1024) + 4 * lang.thread_index()).store((group + 1).spread(4))
        lang.barrier()
        sums = lang.run(records["warpgroup_multiply"](f16, 8), 0.0, 1.0, group * 1024 >> 4)
        lang.run("warpgroup_commit")
        lang.run(records["warpgroup_await"](0))
        (lang.pointer("out", f32) + 4 * lang.thread_index()).store(sums)

    launch(hopper, body, 256, out=found)
    assert [np.unique(group).tolist() for group in found] == [[16], [32]]
