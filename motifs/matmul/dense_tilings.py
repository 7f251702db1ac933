"""The tilings of Hopper's dense schedule for a problem, with an estimate of the time of each."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from treadle.lang.tiles import PANEL
from treadle.motifs.matmul.gpu_dense import DenseTiling
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.routing import Offer, Refusal


def _seconds(problem: MatmulProblem, tiling: DenseTiling) -> float:
    target, tiles = problem.target, problem.tiles(tiling.tokens)
    rounds, steps = -(-tiles * problem.blocks(tiling.bands) // target.processors), -(-problem.columns // tiling.depth)
    multiplying = (
        2 * tiling.depth * max(tiling.tokens, 64) * (tiling.rows + 16) * target.processors / (13.6 * target.flops)
    )
    loading = tiling.step_bytes * target.processors / (2.6 * target.bandwidth)
    memory = 1.05 * problem.weight_bytes * problem.matrices_read(tiles) / target.bandwidth
    looping = (sum((rounds * steps * part) ** 4 for part in (multiplying, loading, 0.25e-6)) + memory**4) ** (1 / 4)
    return target.launch_seconds + looping + rounds * (0.3e-6 + 6e-9 * tiling.rows)


def offers(problem: MatmulProblem, skinny: bool, direct: bool) -> list[Offer]:
    if not problem.target.has("warpgroup_multiply"):
        raise Refusal("it needs Hopper's warpgroup instruction")
    if problem.is_quantised or problem.operand_type.bits != 16 or not problem.weights_copy or problem.columns % 8:
        raise Refusal("it needs 16-bit weights in aligned rows, and default precision")
    if direct and not (problem.input_copies and problem.input_type is problem.operand_type):
        raise Refusal("the input is not in memory as aligned rows of the weights' type")
    found = []
    for tokens, bands, depth in product(
        (16, 32, 64) if skinny else (64, 128), (1, 2, 3, 4, 6, 7, 8, 12, 14, 16), (64, 128, 256)
    ):
        tiling = DenseTiling(tokens, bands, 0, depth)
        slots = min((problem.target.shared_bytes - tiling.staging_bytes - 512) // tiling.step_bytes, 16)
        if slots >= (4 if depth == PANEL else 6) and bands * depth <= 1024:
            found.append(Offer(_seconds(problem, replace(tiling, slots=slots)), replace(tiling, slots=slots)))
    return found
