"""Misused boxes and clusters are reported, and the mended kernels run."""

from functools import partial

import numpy as np
import pytest

from treadle import lang
from treadle.errors import DeviceError
from treadle.lang import BoxMap, f32, i32, u8, u64
from treadle.runtime.simulator import KernelFault
from treadle.suite.records.launching import launch

BOX = BoxMap(np.ones((8, 128), np.uint8), 1, 128, 8, 1, 1, 128, 16, 16, 8, 1)


def copy_a_box(device, box=BOX, column=0, place=0, expected=1024, waits=True):
    def body():
        tile, signal = lang.shared(u8, 1024, 1024), lang.shared(u64, 1).address
        with lang.when(lang.thread_index() == 0):
            lang.run("create_signal", signal, 1)
            lang.run("expect_bytes", signal, expected)
            corner = lang.constant([column, 0, 0, 0], i32)
            lang.run("copy_box", (tile + place).address, lang.box_map("box"), corner, signal)
        lang.barrier()
        if waits:
            lang.run("await_signal", signal, 0)
        tile[lang.thread_index()].get()

    launch(device, body, 32, box=box)


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ({"box": BOX._replace(row_stride=120)}, "misaligned .* invalid"),
        ({"box": BOX._replace(row_stride=-128)}, "invalid"),
        ({"box": BOX._replace(box_rows=257)}, "invalid"),
        ({"box": BOX._replace(row_stride=144)}, "out of bounds"),
        ({"column": 8}, "misaligned"),
        ({"place": 64}, "not a multiple of 128"),
        ({"place": 128}, "out of bounds"),
        ({"expected": 1040}, "deadlock"),
        ({"waits": False}, "before a wait for the copy"),
    ],
)
def test_a_misused_box(hopper, mistake, report):
    copy_a_box(hopper)
    with pytest.raises(KernelFault, match=report):
        copy_a_box(hopper, **mistake)


def trade(step=0, place=0, expected=32, waits=True):
    inbox, thread = lang.Inbox(2, 32), lang.thread_index()
    inbox.send(1 - lang.block_index() % 2 + step, thread + place, thread.to(f32))
    (inbox.receive(expected) if waits else inbox.memory)[thread].get()


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ({"step": 1}, "names block 2 of a cluster of 2"),
        ({"place": 32}, "out of bounds"),
        ({"expected": 33}, "deadlock"),
        ({"waits": False}, "before a wait for the copy"),
    ],
)
def test_a_misused_inbox(hopper, mistake, report):
    launch(hopper, trade, 32, 4)
    with pytest.raises(KernelFault, match=report):
        launch(hopper, partial(trade, **mistake), 32, 4)


def test_a_signal_is_not_ready_for_other_blocks_before_the_clusters_barrier(hopper, monkeypatch):
    monkeypatch.setattr("treadle.lang.clusters.run", lambda word, *x: word == "cluster_barrier" or lang.run(word, *x))
    with pytest.raises(KernelFault, match="race"):
        launch(hopper, trade, 32, 2)


def test_a_launch_holds_whole_clusters(hopper):
    with pytest.raises(DeviceError, match="clusters of 2, so it cannot launch 3 blocks"):
        launch(hopper, trade, 32, 3)
