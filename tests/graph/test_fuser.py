"""A fused graph computes what its ops compute one by one."""

import random

import numpy as np
import pytest
from oracle import assert_close, normal

import treadle
from treadle import ops

WIDTH = 32
WEIGHTS = [treadle.quantize(normal(WIDTH, WIDTH, seed=seed) / 6, "f32") for seed in range(2)]


def heads(x):
    return x.reshape(x.shape[0], 2, WIDTH // 2)


#: Each makes a value [T, WIDTH] from two others, an argument that it may overwrite, and an order of the rows.
STEPS = {
    "add": lambda a, b, out, rows: ops.pair("add", a, b),
    "gate": lambda a, b, out, rows: ops.pair("swiglu", a, b),
    "tanh": lambda a, b, out, rows: ops.unary("tanh", a),
    "first_row": lambda a, b, out, rows: ops.pair("sub", a, b[0]),
    "last_column": lambda a, b, out, rows: ops.pair("mul", a[:, -1:], b),
    "half": lambda a, b, out, rows: ops.pair("add", heads(a), heads(b)[:, 1:]).reshape(a.shape),
    "shuffle": lambda a, b, out, rows: ops.unary("neg", heads(a).transpose(0, 2, 1)).reshape(a.shape),
    "norm": lambda a, b, out, rows: ops.rms_norm(a, b[-1]),
    "head_norm": lambda a, b, out, rows: ops.rms_norm(heads(a)).reshape(a.shape),
    "matmul": lambda a, b, out, rows: ops.matmul(a, WEIGHTS[0]),
    "residual": lambda a, b, out, rows: ops.matmul(a, WEIGHTS[1], residual=b),
    "gated_matmul": lambda a, b, out, rows: ops.gated_matmul(a, *WEIGHTS),
    "plain": lambda a, b, out, rows: ops.matmul(ops.unary("tanh", ops.matmul(a, b)), b.transpose()),
    "neox": lambda a, b, out, rows: ops.rope(heads(a), rows).reshape(a.shape),
    "adjacent": lambda a, b, out, rows: ops.rope(heads(a), rows, style="adjacent", dims=8).reshape(a.shape),
    "gather": lambda a, b, out, rows: ops.get_rows(a, rows),
    "attend": lambda a, b, out, rows: ops.attention(heads(a), heads(b), heads(a), causal=True).reshape(a.shape),
    "publish": lambda a, b, out, rows: ops.set_rows(out, a, rows),
    "accumulate": lambda a, b, out, rows: ops.pair("add", out, a, out=out),
    "norm_into": lambda a, b, out, rows: ops.rms_norm(a, out=out),
    "matmul_into": lambda a, b, out, rows: ops.matmul(a, WEIGHTS[0], residual=out, out=out),
    "shift": lambda a, b, out, rows: (ops.unary("neg", a[:, 1:], out=out[:, :-1]), out)[1],
}


def random_function(seed):
    choose = random.Random(seed)
    program = [
        (choose.choice(list(STEPS)), *(-1 - int(choose.triangular(0, 3 + step, 0)) for _ in "ab"), choose.randrange(2))
        for step in range(choose.randint(3, 9))
    ]
    also = -choose.randint(2, len(program))

    def function(rows, *arrays):
        values = list(arrays)
        for name, a, b, written in program:
            values.append(STEPS[name](values[a], values[b], arrays[written], rows))
        return values[-1], values[also]

    return function, program


def compare(function, token_counts, aliased, device):
    """One compiled function meets each token count in turn, so that a plan that should not be used again shows."""
    compiled, views = treadle.compile(function), [0, 0 if aliased else 1, 2]
    for tokens in token_counts:
        fused, separate, rows = normal(3, tokens, WIDTH), normal(3, tokens, WIDTH), np.arange(tokens)[::-1].copy()
        found = compiled(rows, *(fused[view] for view in views), device=device)
        expected = function(rows, *(separate[view] for view in views))
        for pair in zip((*found, fused), (*expected, separate)):
            assert_close(*pair)


@pytest.mark.parametrize("seed", range(18))
def test_random_graphs(kind_of_device, seed):
    function, program = random_function(seed)
    print(program)
    compare(function, [(1,), (3, 4), (20, 17)][seed % 3], seed % 2, kind_of_device)


def test_a_broadcast_of_a_reshaped_broadcast(kind_of_device):
    def function(rows, a, b, c):
        return ops.pair("add", c, STEPS["half"](a[:1], b[:1], None, rows)), a

    compare(function, (3,), False, kind_of_device)
