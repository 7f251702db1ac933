"""The tilings of Hopper's dense schedule for a problem, with an estimate of the time of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from treadle.lang.tiles import PANEL
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.boxed import PANEL_BYTES
from treadle.motifs.matmul.gpu_dense import DenseTiling
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.motifs.matmul.stretches import SHORTEST
from treadle.routing import Offer, Refusal

#: Sums of int8 products are integers, which this many columns cannot overflow.
_MOST_INTEGER_COLUMNS = (1 << 17) - 1
_CACHE_BYTES = 36 << 20


def steps_of(problem: MatmulProblem, tiling: DenseTiling) -> int:
    return -(-problem.columns // ((PANEL_BYTES if problem.origins[1].codes else PANEL) * tiling.panels))


def _seconds(problem: MatmulProblem, tiling: DenseTiling) -> float:
    target, tiles, steps = problem.target, problem.tiles(tiling.tokens), steps_of(problem, tiling)
    items, places = tiles * problem.blocks(tiling.bands), target.processors
    rounds, meeting = -(-items // places), 0.0
    busiest = rounds * steps
    if tiling.stream_k:
        share = max(-(-(items % places) * steps // places), SHORTEST)
        busiest = items // places * steps + share
        meeting = target.launch_seconds + 1e-6 + (6 + steps / share) * 0.06e-9 * tiling.tokens * tiling.rows
    own_flops, depth = target.flops / places, PANEL * tiling.panels
    multiplying = 2 * depth * max(tiling.tokens, 64) * max(tiling.rows + 32, 96) / (14.6 * own_flops)
    loading = tiling.step_bytes * places / (3.2 * target.bandwidth)
    memory = 1.05 * problem.weight_bytes * problem.matrices_read(tiles) / target.bandwidth
    memory /= 2 if problem.origins[1].codes else 1
    if tiling.stream_k and problem.columns * 2 * (problem.tokens + problem.bands * TILE_ROWS) > _CACHE_BYTES:
        # Blocks are at different columns at any moment, so they share nothing through the cache.
        memory += items % places * steps * tiling.step_bytes / target.bandwidth
    looping = (sum((busiest * part) ** 4 for part in (multiplying, loading, 0.16e-6)) + memory**4) ** 0.25
    finishing = -(-rounds // tiling.residency) * (0.3e-6 + 6e-9 * tiling.rows)
    return target.launch_seconds + tiling.step_bytes * 2e-11 + looping + meeting + finishing


def _shapes(problem: MatmulProblem, skinny: bool) -> Iterator[DenseTiling]:
    x, weights = problem.origins
    # Turned weights come 64 rows at a time, so a small product fills the chip only with fewer tokens to a tile.
    sizes = (16, 32, 64) if skinny else (32, 64, 128) if weights.turned else (64, 128)
    for tokens, bands, panels in product(sizes, (1, 2, 3, 4, 6, 7, 8, 12, 14, 16), (1, 2, 4)):
        # The matrix unit reads 64 rows of the input, of which the weights may stand in for some.
        fits = tokens + TILE_ROWS * bands * panels >= 64
        fits &= not (weights.turned and bands % 4) and not (x.turned and tokens % 64)
        if fits and (panels == 1 or (bands * panels <= 8 and not weights.codes)):
            yield DenseTiling(tokens, bands, 0, panels)
            # Short tiles are mostly latency, which another block hides.
            if tokens == 64 and bands <= 4 and panels == 1 and problem.columns <= 4 * PANEL:
                yield DenseTiling(tokens, bands, 0, panels, 2)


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
        if slots >= (4 if tiling.panels == 1 else 6):
            long = steps_of(problem, tiling) >= 2 * SHORTEST
            for variant in (replace(tiling, slots=slots, stream_k=streams) for streams in (False, True)[: 1 + long]):
                found.append(Offer(problem.mean(partial(_seconds, tiling=variant)), variant))
    return found
