"""A new core: a row softmax in the kernel language. Run it to see it work on a CPU and on two simulated GPUs."""

import math

import numpy as np

import treadle
from treadle.lang import across_threads, exp, fold, larger, variable
from treadle.ops import matmul


def in_numpy(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@treadle.row_kernel(reference=in_numpy)
def softmax(result, x):
    top, total = variable(-math.inf), variable(0.0)
    for run in x.runs():
        top.set(larger(top, fold(x[run], larger)))
    largest = across_threads(top.get(), larger)
    for run in x.runs():
        total += fold(exp(x[run] - largest))
    share = 1 / across_threads(total.get())
    for run in x.runs():
        result[run] = exp(x[run] - largest) * share


@treadle.op
def percentages(x, weight):
    """The product by 100 is done inside the softmax's kernel."""
    return 100 * softmax(matmul(x, weight))


if __name__ == "__main__":
    logits = np.random.default_rng(0).normal(size=(3, 1001)).astype(np.float32)
    for device in ("cpu", "sim:sm_90", "sim:gfx942"):
        np.testing.assert_allclose(softmax(logits, device=device), in_numpy(logits.astype(float)), rtol=1e-5)
        print(f"right on {device}")
    print(percentages.plan(logits[:1], logits, target="sm_90"))
