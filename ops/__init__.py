"""The shipped ops. Each also takes `out=`, `device=`, `route=` and `precision=`."""

from treadle.ops.attend import attention
from treadle.ops.choose import argmax, sample, top_k
from treadle.ops.elementwise import pair, pointwise, unary
from treadle.ops.fused import matmul_residual, norm_gated_matmul, norm_qkv
from treadle.ops.gemm import gemm_batched, gemm_contraction, gemm_grouped, gemm_multi_abd, gemm_scaled
from treadle.ops.norm import add_rms_norm, rms_norm
from treadle.ops.products import gated_matmul, gated_matmul_id, matmul, matmul_id, matmul_selected
from treadle.ops.rows import get_rows, rope, rope_set_rows, set_rows
