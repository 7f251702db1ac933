"""One small call of each kind of GPU schedule, in one process, for compute-sanitizer to watch.

compute-sanitizer --tool racecheck python tests/sanitizer_subset.py cuda
"""

import sys

import numpy as np
from forcing import forced
from oracle import normal

import treadle
from treadle import ops
from treadle.motifs.attention import routes
from treadle.runtime import open_device

device = sys.argv[1]

for format, tokens in ("q4_k", 1), ("q6_k", 5), ("mxfp4", 16), ("q4_0", 40), ("q4_k", 200), ("f16", 200), ("f32", 20):
    ops.matmul(normal(tokens, 1024), treadle.quantize(normal(200, 1024), format), device=device)
experts, ids = treadle.quantize(normal(4, 64, 256), "q8_0"), np.random.default_rng(0).integers(0, 4, (40, 2))
ops.matmul_id(normal(40, 256), experts, ids, device=device, route="skinny")

for tokens, keys in (1, 700), (100, 100):
    ops.attention(normal(tokens, 8, 128), *normal(2, keys, 2, 128, dtype=np.float16), causal=True, device=device)
ops.attention(normal(3, 8, 64), *normal(2, 50, 2, 64), device=device)
routes.PIPELINED_ROWS = 0
caches = normal(2, 1100, 2, 128, dtype=np.float16)
ops.attention(normal(100, 8, 128), *caches, causal=True, splits=1, route="tiled", device=device)

if open_device(device).target.has("copy_box"):
    a, b = normal(2, 136, 1040, dtype=np.float16)
    for stream_k in False, True:
        with forced("tiled_direct", tile_m=128, tile_n=128, stream_k=stream_k):
            ops.gemm_multi_abd.fresh()([a.T], [b.T], transpose_a=True, device=device)
    with forced("tiled_direct", tile_m=32, tile_n=64):
        ops.gemm_multi_abd.fresh()([a[:, :136]], [b[:, :72]], [a[:, :72]], device=device)
    with forced("tiled_direct", tile_m=64, tile_n=64):
        ops.gemm_grouped.fresh()([a, a[:0], a[:9, :64]], [b, b, b[:24, :64]], transpose_b=True, device=device)
        for kind, codes in ("int8", np.ones((70, 272), np.int8)), ("fp8", np.ones((70, 272), np.uint8)):
            ops.gemm_scaled.fresh()(codes, codes, a_type=kind, b_type=kind, transpose_b=True, device=device)
    for kernel in "direct_matrix", "skinny_matrix":
        with forced(kernel, tile_m=8, splits=2, clustered=True):
            ops.matmul.fresh()(a[:19, :1024], treadle.quantize(b[:, :1024], "q4_0"), device=device)
    for splits in 3, 16:
        caches = normal(2, 700, 1, 64, dtype=np.float16)
        ops.attention(normal(1, 4, 64), *caches, sinks=normal(4), splits=splits, route="skinny", device=device)

ops.add_rms_norm(*normal(2, 5, 1000), normal(1000), device=device)
ops.sample(normal(2, 5000), 3, 0.7, 40, 0.9, device=device)
ops.top_k(normal(3, 64), 4, device=device)
