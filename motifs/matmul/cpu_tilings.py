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
#: For one token, by a vector's lanes: the fewest streams, and the bytes of weights to each worker that earn one more.
#: A stream adds requests in flight once it is long, but starts cold and makes tasks coarser.
_STREAMS = {8: (2, 200 << 10), 16: (1, 2 << 20)}


def _cells(problem: MatmulProblem) -> int:
    """The sums in a register tile. Integer sums need a second set of registers unless they stay in 16 bits."""
    if not problem.is_integer:
        return problem.target.registers * 3 // 4
    return problem.target.registers * (4 if problem.target.has("multiply_byte_pairs") else 3) // 8


def _register_tile(problem: MatmulProblem, most_tokens: int) -> tuple[int, int]:
    """Streams and tokens."""
    cells, panels_each = _cells(problem), TILE_ROWS // problem.target.lanes
    streams = max(1, (4 if cells >= 4 * most_tokens else 2) // panels_each)
    return streams, max(1, min(most_tokens, cells // (streams * panels_each)))


def _streaming_tile(problem: MatmulProblem, most_tokens: int) -> tuple[int, int]:
    """The same where weights are decoded as they stream past, which is done again for each tile of tokens."""
    target = problem.target
    if most_tokens == 1 and target.lanes in _STREAMS and not problem.plain:
        fewest, long = _STREAMS[target.lanes]
        return target.streams or fewest + (problem.weight_bytes > long * target.processors), 1
    if target.lanes == TILE_ROWS and problem.is_integer and problem.tokens <= 16:
        return min(_cells(problem) // most_tokens, 2), most_tokens
    return _register_tile(problem, most_tokens)


def _tails(problem: MatmulProblem, tokens: int) -> tuple[int, ...]:
    if problem.tokens > 64 * problem.matrices:
        return ()
    sizes = {1, tokens // 2} if problem.tokens > tokens or problem.chosen else {problem.tokens * 3 // 4, problem.tokens}
    return tuple(sorted(sizes - {0, tokens}))


def _decoding(problem: MatmulProblem) -> float:
    """What a register tile spends on decoding its weights, in units of one token's multiply-adds."""
    format = problem.shapes[0].format
    if not isinstance(format, Quantised):
        return 0.7
    if not problem.is_integer:
        return 3.0
    is_joined = 8 % format.codes.width != 0
    return 0.4 + 0.5 * is_joined + 0.4 * (format.block > 64) + 0.8 * (bool(format.codebook) or format.group < 32)


def _seconds(problem: MatmulProblem, tiling: CpuTiling) -> float:
    target, tiles = problem.target, problem.tiles(tiling.slots)
    rounds = -(-min(-(-problem.tokens // tiles), tiling.slots) // tiling.tokens)
    # In units of one token's multiply-adds: decoding in registers, or once into cache, and a small tile's stalls.
    decode = 6.0 if tiling.depth else rounds * _decoding(problem)
    work = tiles * (rounds * (tiling.tokens + 0.15) + decode)
    arithmetic = 2 * problem.weights * work / (target.flops * (3 if problem.is_integer else 1))
    memory = problem.weight_bytes * tiles / target.bandwidth
    return target.launch_seconds + max(arithmetic, memory) + min(arithmetic, memory) / 4


def _direct(problem: MatmulProblem, most_tokens: int, slots: int) -> Offer:
    streams, tokens = _streaming_tile(problem, most_tokens)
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
    ahead = problem.tile_bytes + (3072 if streams <= 2 else 512)
    tiling = CpuTiling(streams, tokens, bands, slots, 0, ahead, _tails(problem, tokens))
    return Offer(_seconds(problem, tiling), tiling)


def vector(problem: MatmulProblem) -> list[Offer]:
    return [_direct(problem, 1, 1)]


def skinny(problem: MatmulProblem) -> list[Offer]:
    slots = 32 if problem.tokens == 32 and not problem.chosen else 16
    return [_direct(problem, tokens, slots) for tokens in (2, 4, 8)]


def tiled(problem: MatmulProblem) -> list[Offer]:
    target, (streams, tokens) = problem.target, _register_tile(problem, 12)
    formats = (shape.format for shape in problem.shapes)
    splits = any(isinstance(format, Quantised) and SplitBytes.suits(format.byte_bits, target) for format in formats)
    column_bytes, weight_bytes = (1.5 + 0.75 * splits,) * 2 if problem.is_integer else (4, 4)
    room = _FIRST_CACHE * target.registers // 16 if problem.is_integer else _FIRST_CACHE
    depth = max(int(room / (streams * TILE_ROWS * weight_bytes)), 192, problem.span)
    depth = depth // problem.span * problem.span
    depth = -(-problem.steps // -(-problem.steps * problem.span // depth)) * problem.span  # Stretches of equal length.
    slots = min(1 << (int(_SECOND_CACHE * target.registers / 16 / (depth * column_bytes))).bit_length() - 1, 256)
    if problem.tokens == 2 * slots <= 256:  # A few tokens more would stage it all again.
        slots = problem.tokens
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
