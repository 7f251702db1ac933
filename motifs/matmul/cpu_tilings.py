"""The CPU schedule's tilings for a problem, with an estimate of the time of each."""

from __future__ import annotations

from treadle.lang import SplitBytes
from treadle.motifs.formats import Quantised
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.cpu import CpuTiling
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.routing import Offer, Refusal

#: A task streams about this many bytes of weights; staged weights and a task's activations fill this much cache.
_TASK_BYTES, _FIRST_CACHE, _SECOND_CACHE = 48 << 10, 24 << 10, 256 << 10


def _register_tile(problem: MatmulProblem, most_tokens: int) -> tuple[int, int]:
    """Streams and tokens. Integer sums need a second set of registers unless they stay in 16 bits."""
    target = problem.target
    panels_each = TILE_ROWS // target.lanes
    cells = target.registers * 3 // 4
    if problem.is_integer:
        cells = 8 if target.has("multiply_byte_pairs") else cells // 2
    streams = max(1, (4 if most_tokens == 1 or cells >= 4 * min(most_tokens, 6) else 2) // panels_each)
    return streams, max(1, min(most_tokens, cells // (streams * panels_each)))


def _tails(problem: MatmulProblem, tokens: int) -> tuple[int, ...]:
    if problem.tokens > 64 * problem.matrices:
        return ()
    sizes = {1, tokens // 2} if problem.tokens > tokens or problem.chosen else {problem.tokens * 3 // 4, problem.tokens}
    return tuple(sorted(sizes - {0, tokens}))


def _seconds(problem: MatmulProblem, tiling: CpuTiling) -> float:
    target, tiles = problem.target, problem.tiles(tiling.slots)
    rounds = -(-min(-(-problem.tokens // tiles), tiling.slots) // tiling.tokens)
    # In units of one token's multiply-adds: decoding in registers, or once into cache, and a small tile's stalls.
    decode = 6.0 if tiling.depth else rounds * (0.7 if problem.is_integer or not problem.is_quantised else 3.0)
    work = tiles * (rounds * (tiling.tokens + 0.15) + decode)
    arithmetic = 2 * problem.weights * work / (target.flops * (3 if problem.is_integer else 1))
    memory = problem.weight_bytes * tiles / target.bandwidth
    return target.launch_seconds + max(arithmetic, memory) + min(arithmetic, memory) / 4


def _direct(problem: MatmulProblem, most_tokens: int, slots: int) -> Offer:
    streams, tokens = _register_tile(problem, most_tokens)
    if tokens == 1:  # A long tile of each stream holds many values, and too many would spill.
        streams = min(streams, max(2 * problem.target.registers * problem.target.lanes // problem.span, 1))
    band_bytes = problem.weight_bytes / problem.bands
    balanced = problem.bands // (8 * problem.target.processors * streams)
    bands = max(
        1,
        min(
            round(_TASK_BYTES / (streams * band_bytes)),
            max(balanced, round(_TASK_BYTES / 4 / (streams * band_bytes))),
            16,
        ),
    )
    tiling = CpuTiling(streams, tokens, bands, slots, 0, 4096 // max(streams, 2), _tails(problem, tokens))
    return Offer(_seconds(problem, tiling), tiling)


def vector(problem: MatmulProblem) -> list[Offer]:
    return [_direct(problem, 1, 1)]


def skinny(problem: MatmulProblem) -> list[Offer]:
    return [_direct(problem, tokens, 16) for tokens in (2, 4, 8)]


def tiled(problem: MatmulProblem) -> list[Offer]:
    target, (streams, tokens) = problem.target, _register_tile(problem, 12)
    formats = (shape.format for shape in problem.shapes)
    splits = any(isinstance(format, Quantised) and SplitBytes.suits(format.byte_bits, target) for format in formats)
    column_bytes, weight_bytes = (1.5 + 0.75 * splits,) * 2 if problem.is_integer else (4, 4)
    depth = max(int(_FIRST_CACHE * target.registers / 16 / (streams * TILE_ROWS * weight_bytes)), 256)
    depth = depth // problem.span * problem.span
    depth = -(-problem.steps // -(-problem.steps * problem.span // depth)) * problem.span  # Stretches of equal length.
    slots = min(1 << (int(_SECOND_CACHE * target.registers / 16 / (depth * column_bytes))).bit_length() - 1, 512)
    slots = problem.tokens if problem.tokens == 2 * slots else slots  # A few tokens more would stage it all again.
    if problem.chosen:
        slots = min(slots, max(16, 4 * problem.tokens // problem.matrices))
    slots, length = max(slots, 2) + -slots % tokens, -(-problem.bands // streams)
    most = max(1, min(length * problem.tiles(slots) // (12 * target.processors), 16 // streams))
    tiling = CpuTiling(streams, tokens, -(-length // -(-length // most)), slots, depth, tails=_tails(problem, tokens))
    return [Offer(_seconds(problem, tiling), tiling)]


def preparing_itself(problem: MatmulProblem, offers: list[Offer]) -> list[Offer]:
    """Each worker prepares every row for itself, which saves a launch."""
    tiling, row = offers[0].setting, problem.row_form(problem.columns + problem.span).row_bytes
    if problem.chosen or problem.tokens > tiling.slots:
        raise Refusal("a worker keeps only one tile of prepared rows")
    if (tiling.slots + 8) * row > problem.target.shared_bytes // 2:
        raise Refusal("the prepared rows do not fit a worker's scratch")
    return [Offer(offer.seconds + problem.tokens * problem.columns * 0.25e-9, offer.setting) for offer in offers]
