"""Faults planted in the real schedules. Each call passes as it is, and must fail with its fault."""

from dataclasses import replace

import pytest

from treadle import TreadleError
from treadle.graph import Operand
from treadle.lang import as_value, loop, when
from treadle.manifest import describe_call
from treadle.motifs.attention import scene
from treadle.motifs.matmul import forms, gpu_vector, product
from treadle.motifs.rows import schedules, sweep
from treadle.runtime.cpu import Cpu
from treadle.runtime.simulator import Simulator
from treadle.suite.judge import judge

DEVICES = {"cpu": Cpu, "sim": lambda: Simulator("sm_80")}


@pytest.fixture
def caught(monkeypatch):
    def check(device, call, owner, name, faulty, message, layout="dense"):
        """A device keeps the kernels that it has traced, so each run gets a new one."""
        judge(call, DEVICES[device](), 0, layout)
        monkeypatch.setattr(owner, name, faulty)
        with pytest.raises(TreadleError, match=message):
            judge(call, DEVICES[device](), 0, layout)

    return check


def matmul(weight="q4_k", op="matmul", **sizes):
    return describe_call(op, {"m": 2, "n": 40, "k": 512} | sizes, weight, route="vector")


def test_a_missing_barrier(caught):
    caught("sim", matmul(m=1), gpu_vector, "barrier", lambda: None, "race|unwritten")


def test_a_dropped_tail_mask_breaks_a_guard(caught):
    caught("cpu", matmul("f32", m=1, n=17), product, "when", lambda condition: when(True), "memory outside")


def test_a_dropped_tail_clamp_is_out_of_bounds_on_the_simulator(caught):
    call = describe_call("rms_norm", {"m": 3, "k": 33})
    caught("sim", call, sweep, "smaller", lambda column, last: column, "out of bounds")


def test_a_dropped_tail(caught):
    def faulty(start, stop, step=1):
        return loop(start, stop - 1 if step == 1 else stop, step)

    caught("cpu", describe_call("unary", {"m": 3, "k": 33}), schedules, "loop", faulty, "it is nan")


@pytest.mark.parametrize("op", ["matmul", "norm_gated_matmul"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_gain_of_two_percent(caught, device, op):
    store = Operand.store
    caught(device, matmul(op=op, n=144), Operand, "store", lambda self, at, x: store(self, at, x * 1.02), "L2|bounds")


def test_a_gain_of_two_percent_in_the_activations(caught):
    fma = forms.fma
    faulty = lambda a, b, c: fma(a, b * 0.98 if isinstance(c, float) else b, c)  # noqa: E731
    caught("cpu", matmul("q8_0"), forms, "fma", faulty, "L2|bounds")


def test_one_zeroed_output_in_four_thousand(caught):
    store = Operand.store

    def faulty(self, at, x):
        return store(self, at, x * (1 - ((as_value(at.row) == 30) & (as_value(at.column) == 128)).to(x.dtype)))

    caught("cpu", matmul(m=32, n=129), Operand, "store", faulty, r"1 of 4128 elements: at \[30, 128\]")


def test_split_attention_without_its_row_guard(caught):
    """A padding row repeats the last row, so the guard is only missed once that clamp is gone too."""
    query = scene.Work.query

    def faulty(self, place):
        clamped, beyond = query(self, place), self.first_row + place - (self.tokens * self.scene.group - 1)
        return replace(clamped, head=clamped.head + scene.larger(beyond, 0), exists=as_value(place) >= 0)

    sizes = {"m": 1, "kv_heads": 2, "group": 7, "d": 64, "s": 77}
    call = describe_call("attention", sizes, "f16", variant="split", route="skinny")
    caught("sim", call, scene.Work, "query", faulty, "out of bounds")
