"""See what a plan is doing: where its time goes, which routes it takes, and where a wrong result begins.

python inspect_plan.py [DEVICE]
"""

import sys

import numpy as np

import treadle
from treadle import ops

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
random = np.random.default_rng(0)
gate, up, down = (treadle.quantize(random.standard_normal((256, 256)) / 16, "q8_0") for _ in range(3))
x = random.standard_normal((1, 256)).astype(np.float16)


@treadle.op
def feed_forward(x, gain):
    normal = ops.rms_norm(x, gain)
    hidden = ops.gated_matmul(normal, gate, up)
    return ops.matmul(hidden, down, residual=x)


# Each launch's time, and its share of the limit that it comes closest to.
print(treadle.profile(feed_forward, x, np.ones(256, np.float16), device=device), end="\n\n")

# The family of routes for each token count. It needs no such GPU.
routes = treadle.route_map("matmul", n=4096, k=4096, weight="q4_k", target="sm_90")
print(routes, end="\n\n")
routes.plot("routes.svg")

# With a gain this large the result is not finite. The cause is the gated product, which overflows f16.
comparison = treadle.compare_ops(feed_forward, x, np.full(256, 500, np.float16), device=device)
print(comparison)
assert comparison.first_departure.op == "gated_matmul"
