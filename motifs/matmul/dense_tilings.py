"""The tilings of Hopper's dense schedule for a problem, with an estimate of the time of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from treadle.lang import Target
from treadle.lang.tiles import PANEL
from treadle.motifs.matmul.boxed import PANEL_BYTES
from treadle.motifs.matmul.gpu_dense import DenseTiling
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.motifs.matmul.stretches import SHORTEST
from treadle.routing import Offer, Refusal

#: Sums of int8 products are integers, which this many columns cannot overflow.
_MOST_INTEGER_COLUMNS = (1 << 17) - 1


def steps_of(problem: MatmulProblem, tiling: DenseTiling) -> int:
    return -(-problem.columns // ((PANEL_BYTES if problem.origins[1].codes else PANEL) * tiling.panels))


def most_clusters(target: Target, tiling: DenseTiling) -> int:
    """A cluster stays within one group of multiprocessors, and four leave some of those unused."""
    usable = target.processors if tiling.blocks <= 2 or tiling.residency > 1 else target.processors * 10 // 11
    return max(usable // tiling.blocks, 1)


def _seconds(problem: MatmulProblem, tiling: DenseTiling) -> float:
    target, tiles, steps = problem.target, problem.tiles(tiling.tokens * tiling.tall), steps_of(problem, tiling)
    items, clusters = tiles * problem.blocks(tiling.bands * tiling.wide), most_clusters(target, tiling)
    rounds, meeting = -(-items // clusters), 0.0
    busiest = rounds * steps
    if tiling.stream_k:
        share = max(-(-(items % clusters) * steps // clusters), SHORTEST)
        busiest = items // clusters * steps + share
        meeting = target.launch_seconds + 1e-6 + (3 + steps / share) * 0.04e-9 * tiling.tokens * tiling.rows
    own_flops, depth = target.flops / target.processors, PANEL * tiling.panels
    multiplying = 2 * depth * max(tiling.tokens, 64) * max(tiling.rows + 16, 96) / (13.6 * own_flops)
    fetched = PANEL_BYTES * tiling.panels * (tiling.tokens / tiling.wide + tiling.rows / tiling.tall)
    loading = max(fetched * min(items, clusters) * tiling.blocks / 2.2, tiling.step_bytes * target.processors / 4)
    memory = 1.05 * problem.weight_bytes * problem.matrices_read(tiles) / target.bandwidth
    memory /= 2 if problem.origins[1].codes else 1
    parts = multiplying, loading / target.bandwidth, 1e-6 / tiling.slots
    looping = (sum((busiest * part) ** 4 for part in parts) + memory**4) ** (1 / 4)
    starting = 0.2e-6 * (tiling.blocks > 1) - 1e-6 * (tiling.residency > 1)
    return target.launch_seconds + starting + looping + meeting + rounds * (0.3e-6 + 6e-9 * tiling.rows)


def _shapes(problem: MatmulProblem, skinny: bool) -> Iterator[DenseTiling]:
    x, weights = problem.origins
    sizes = [size for size in ((16, 32, 64) if skinny else (64, 128)) if size >= 64 or not x.turned]
    clusters = ((1, 1), (1, 2)) if skinny else ((1, 1), (2, 1), (1, 2), (2, 2))
    each = problem.tokens // problem.matrices if problem.even else problem.tokens
    for tokens, bands, (tall, wide), residency in product(sizes, (1, 2, 3, 4, 6, 7, 8, 12, 14, 16), clusters, (1, 2)):
        is_spare = tokens * tall >= 2 * max(each, sizes[0]) or (wide > 1 and problem.bands <= bands)
        registers = 8 * bands * (1 + bool(weights.codes)) + 48
        if (
            is_spare
            or bands % (4 if weights.turned else tall)
            or (residency > 1 and registers > 168 - 56 * (tokens > 64))
        ):
            continue
        yield from (
            DenseTiling(tokens, bands, 0, panels, tall, wide, residency)
            for panels in (1, 2, 4)
            # The matrix unit reads 64 rows of the input, of which the weights may stand in for some.
            if tokens + 16 * bands * panels >= 64 and (panels == 1 or (bands * panels <= 8 and not weights.codes))
        )


def offers(problem: MatmulProblem, skinny: bool, direct: bool) -> list[Offer]:
    target, codes = problem.target, [origin.codes for origin in problem.origins]
    if not target.has("copy_box"):
        raise Refusal("it needs Hopper's copy engine and warpgroup instruction")
    if problem.is_quantised or problem.operand_type.bits != 16 or not problem.weights_copy:
        raise Refusal("it needs dense weights of 16 or 8 bits in aligned rows or columns, and default precision")
    if direct and not (problem.input_copies and problem.input_type is problem.operand_type):
        raise Refusal("the input is not in memory as aligned rows or columns of the weights' type")
    if any(codes[not direct :]) and not (direct and all(codes) and codes.count("int8") != 1):
        raise Refusal("8-bit operands must both be integers or both be floats, and be read where they lie")
    if "int8" in codes[not direct :] and problem.columns > _MOST_INTEGER_COLUMNS:
        raise Refusal("integer sums of so many columns could overflow")
    found = []
    for tiling in _shapes(problem, skinny):
        room = (target.shared_bytes + 1024) // tiling.residency - 1024 - tiling.staging_bytes - 512
        slots = min(room // tiling.step_bytes, 16)
        if slots >= (4 if tiling.panels == 1 or tiling.residency > 1 else 6):
            long = steps_of(problem, tiling) >= 2 * SHORTEST
            for variant in (replace(tiling, slots=slots, stream_k=streams) for streams in (False, True)[: 1 + long]):
                found.append(Offer(_seconds(problem, variant), variant))
    return found
