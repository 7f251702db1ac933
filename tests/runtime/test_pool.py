"""The CPU's workers: how many there are, what they do when idle, and who takes a late one's blocks."""

import threading

import numpy as np
import pytest
from oracle import normal, random_weight
from waiting import wait_for

from treadle import ops
from treadle.runtime import cpu, pool
from treadle.targets import usable_cores

X = np.arange(1 << 19, dtype=np.float32)


@pytest.fixture
def four_workers(monkeypatch):
    monkeypatch.setattr(cpu, "thread_count", lambda: 4)
    return cpu.Cpu()


def test_asking_for_more_threads_than_cores_gives_one_for_each_core(monkeypatch):
    monkeypatch.setenv("TREADLE_THREADS", str(8 * usable_cores()))
    assert cpu.Cpu().target.processors == usable_cores()


def test_idle_workers_sleep_and_wake_for_the_next_call(four_workers):
    for amount in (1, 2):
        np.testing.assert_array_equal(ops.pointwise("add", X, amount, device=four_workers), X + amount)
        wait_for(lambda: four_workers.workers()._asleep == 3)


def test_the_blocks_of_workers_that_never_come_are_taken_by_the_others(four_workers, monkeypatch):
    monkeypatch.setattr(pool.Pool, "_serve", lambda *_: None)
    out = np.zeros_like(X)
    caller = threading.Thread(target=lambda: ops.pointwise("add", X, 1, out=out, device=four_workers), daemon=True)
    caller.start()
    caller.join(60)
    assert not caller.is_alive()
    np.testing.assert_array_equal(out, X + 1)


WEIGHT, ROWS, KEYS = random_weight("q4_0", 64, 256), normal(100, 256), normal(70, 2, 32)
CALLS = {
    "map": lambda: ops.pointwise.bind("neg", ROWS),
    "vector": lambda: ops.matmul.bind(ROWS[:1], WEIGHT),
    "tiled": lambda: ops.matmul.bind(ROWS, WEIGHT),
    "both in one launch": lambda: ops.gemm_grouped.bind([ROWS[:1], ROWS], [ROWS.T, ROWS.T]),
    "attention": lambda: ops.attention.bind(normal(1, 4, 32), KEYS, KEYS),
}


@pytest.mark.parametrize("bind", CALLS.values(), ids=CALLS)
def test_a_kernel_writes_nothing_for_a_worker_that_is_still_waiting(bind):
    bound, scratch = bind(), cpu.aligned_bytes(1 << 21)
    results = bound() if isinstance(bound.result, list) else [bound()]
    step = bound.steps[-1]
    words = np.array([number for _, number in step.arguments], np.int64)

    def untouched_by(visit):
        for result in results:
            result[...] = np.nan
        for block in range(step.blocks):
            pool.NativeKernel(step.function.handle)(words.ctypes.data, block, scratch.ctypes.data, visit)
        return [np.isnan(result).all() for result in results]

    assert all(untouched_by(-1)) and all(untouched_by(-24)) and not any(untouched_by(1))
