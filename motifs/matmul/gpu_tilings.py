"""The GPU schedules' tilings for a problem, with an estimate of the time of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from treadle.lang import f16, f32, ring_bytes
from treadle.lang.tiles import PANEL
from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul.gpu_matrix import MatrixTiling
from treadle.motifs.matmul.gpu_vector import VectorTiling
from treadle.motifs.matmul.multipliers import STAGE_COLUMNS
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.routing import Offer, Refusal

_MOST_THREADS = 512


class _Fit(NamedTuple):
    #: Rates, as multiples of the f32 rate and of the memory's.
    warpgroup: float
    cache: float
    #: f32 operations that widening a weight is worth, and how much of the multiplying holds up a wave.
    widening: float
    multiplying: float
    #: Seconds: for a step of activations, a turn of one slot of weights, a split's sum, and a byte of the first turn.
    step: float
    turn: float
    meeting: float
    ramp: float


#: For tiled and for skinny tilings.
_FITS = (
    _Fit(13.6, 3.0, 10.3, 1.6, 0.11e-6, 0.39e-6, 0.1e-9, 0),
    _Fit(11.4, 4.3, 6.9, 1, 0.26e-6, 0.19e-6, 0.06e-9, 2.7e-12),
)


def vector_columns(problem: MatmulProblem, tiling: VectorTiling) -> int:
    return -(-problem.steps // tiling.waves_k) * tiling.waves_k * problem.span


def vector(problem: MatmulProblem, fused: bool) -> list[Offer]:
    target, offers = problem.target, []
    most_waves, asynchronous = _MOST_THREADS // target.wave, target.has("copy_async") and not problem.plain
    rounds = -(-problem.bands * problem.tokens // (16 * target.processors))
    wanted = next(
        (each for each in range(1, 17) if problem.blocks(each) * problem.tokens <= rounds * target.processors), 16
    )
    for waves_k, waves_n in product(range(1, min(problem.steps, most_waves) + 1), range(1, wanted + 1)):
        waves, turns = waves_n * waves_k, -(-problem.steps // waves_k)
        if waves > most_waves:
            continue
        tiling = VectorTiling(waves_n, waves_k, -(-wanted // waves_n), 0)
        room = target.shared_bytes - 4 * waves * tiling.bands * TILE_ROWS - 2048
        room -= problem.row_form(vector_columns(problem, tiling)).row_bytes * fused
        if asynchronous:
            tiling = replace(tiling, alone=problem.chosen and rounds == 1 and target.has("await_predecessor"))
            # Leaving a third of the memory free lets the next launch start, and fill its own rings, early.
            slots = min(
                tiling.bands * turns, (room - target.shared_bytes // 3) // (waves * (problem.tile_bytes + 16)), 8
            )
            tiling = replace(tiling, slots=max(slots, 1 if target.has("copy_bulk") else 2))
        if ring_bytes(problem.tile_bytes, tiling.slots, asynchronous, waves=waves) > room:
            continue
        blocks = problem.blocks(waves_n * tiling.bands) * problem.tokens
        busiest = (
            -(-blocks // target.processors)
            * waves
            * tiling.bands
            * turns
            * problem.weight_bytes
            / problem.bands
            / problem.steps
        )
        if asynchronous and target.has("await_predecessor") and 4 * blocks <= target.processors and not problem.chosen:
            busiest /= 4  # A few blocks have the memory to themselves, and most of their weights before they wait.
        memory = max(problem.weight_bytes * problem.tokens, 0.9 * busiest * target.processors) / target.bandwidth
        serial = -(-blocks // target.processors) * (
            tiling.bands * turns * 0.1e-6 + fused * 0.1e-6 * problem.columns / (8 * target.wave * waves)
        )
        memory *= 1.7 if problem.plain else 1  # A plain array comes through registers, with less in flight.
        offers.append(Offer(target.launch_seconds + memory + serial / 2, tiling))
    if not offers:
        raise Refusal("the prepared row does not fit shared memory")
    return offers


def matrix_turns(problem: MatmulProblem, tiling: MatrixTiling) -> int:
    return -(-problem.steps // (tiling.waves_k * tiling.splits))


def _with_rings(problem: MatmulProblem, tiling: MatrixTiling) -> MatrixTiling | None:
    """Gives the rings the shared memory that there is; None if it is too little."""
    target, waves = problem.target, tiling.waves_n * tiling.waves_k
    room, turns = (
        target.shared_bytes // tiling.residency
        - 4 * (tiling.rows + tiling.tokens + tiling.inbox)
        - 2048 * (1 + tiling.narrows),
        matrix_turns(problem, tiling),
    )
    if 4 * tiling.waves_k * tiling.tokens * tiling.pitch > room:
        return None
    step = tiling.stages * tiling.tokens * STAGE_COLUMNS * problem.operand_type.size
    steps = turns * problem.span // STAGE_COLUMNS * tiling.waves_k // tiling.stages
    fewest = 2 + target.has("copy_bulk") + (tiling.multiplier == "warpgroup")
    for weight_slots in (4, 3, 2) if target.has("copy_bulk") and not problem.plain else (0,):
        weight_slots = min(weight_slots, turns) if tiling.tokens <= 64 else min(weight_slots, 2)
        left = room - tiling.bands * ring_bytes(problem.tile_bytes, weight_slots, weight_slots > 0, waves=waves)
        slots = max(fewest, min(left // (step + 16) - 1, steps, 4 if tiling.stages > 1 else 8))
        if ring_bytes(step, slots, target.has("copy_async")) <= left:
            return replace(tiling, slots=slots, weight_slots=weight_slots)
    return None


def _matrix_seconds(problem: MatmulProblem, tiling: MatrixTiling) -> float:
    """A soft maximum of what each unit needs. The constants are fitted to timings on an H100, within about 10%."""
    target, waves, size = problem.target, tiling.waves_n * tiling.waves_k, problem.operand_type.size
    tiles, turns, fit = problem.tiles(tiling.tokens), matrix_turns(problem, tiling), _FITS[tiling.stages > 1]
    # A cluster stays within one group of multiprocessors, so large ones leave some unused.
    places = max(int(target.processors * (0.85 if tiling.clustered and tiling.splits > 2 else 1)), 1)
    blocks = -(-tiles * problem.blocks(tiling.waves_n * tiling.bands) * tiling.splits // places)
    together = min(blocks, tiling.residency)
    rounds = -(-blocks // together)
    # One block's work, in seconds of each unit of its multiprocessor.
    columns, own_flops = turns * tiling.waves_k * problem.span, target.flops / target.processors
    weights, rate = tiling.rows * columns, {"scalar": 0.6, "wave": 6.0, "warpgroup": fit.warpgroup}[tiling.multiplier]
    multiplying, widening = 2 * weights * tiling.tokens / (rate * own_flops), fit.widening * weights / own_flops
    loaded = columns * tiling.tokens * size + weights * problem.weight_bytes / problem.weights
    loading = loaded * target.processors / (fit.cache * target.bandwidth)
    waiting = fit.step * columns / (STAGE_COLUMNS * tiling.stages) + fit.turn * turns / max(tiling.weight_slots, 1)
    serial = (fit.multiplying * multiplying + 37 * weights / own_flops) / waves * (0.7 + 0.3 * together) + waiting
    memory = 1.05 * problem.weight_bytes * problem.matrices_read(tiles) / target.bandwidth
    parts = blocks * multiplying, blocks * widening, blocks * loading, rounds * serial, memory
    # A block that leaves room may be joined by one of its own launch, while other multiprocessors stand idle.
    looping = sum(part**3 for part in parts) ** (1 / 3) * (
        1.2 if tiling.residency > blocks else 0.975 if together > 1 else 1
    )
    sums = tiling.rows * min(tiling.tokens, problem.tokens)
    meeting = 0.22e-6 + 0.14e-9 * sums if tiling.clustered else 0.85e-6 + fit.meeting * sums * tiling.splits
    finishing = 0.15e-6 + 0.02e-9 * sums + meeting * (tiling.splits > 1) + fit.ramp * loaded / turns
    return target.launch_seconds + looping + rounds * finishing


def _shapes(problem: MatmulProblem, sizes: tuple[int, ...], skinny: bool) -> Iterator[MatrixTiling]:
    target, stages = problem.target, problem.span // STAGE_COLUMNS
    matrix = target.matrices.get(problem.operand_type)
    residencies = (1, 2) if skinny and target.has("await_predecessor") else (1,)
    for tokens, bands, waves_n, waves_k, residency in product(
        sizes, (1, 2, 4), (2, 4, 7, 8, 12), (1, 2, 4) if skinny else (1,), residencies
    ):
        threads = waves_n * waves_k * target.wave
        if matrix is None:
            multiplier, sums = "scalar", bands * tokens * 64 // target.wave
        else:
            grouped = target.has("warpgroup_multiply") and tokens >= 16 and waves_n % 4 == 0
            multiplier, sums = "warpgroup" if grouped else "wave", bands * tokens * TILE_ROWS // target.wave
        # Weights from a ring are loaded as they are needed. Others wait in registers for a whole turn.
        held = 2 * bands * problem.tile_bytes // (4 * target.wave)
        held *= 64 // target.wave if matrix is None else matrix.slots("a") * target.wave // (TILE_ROWS * matrix.depth)
        held = 8 * bands if target.has("copy_bulk") and not problem.plain else held
        registers = min(target.registers, (1 << 16) // (-(-threads // 128) * 128 * residency) // 8 * 8)
        if not target.has("copy_async"):  # The next step of activations waits in registers.
            step = tokens * STAGE_COLUMNS * problem.operand_type.size * (stages * waves_k if skinny else 1)
            held += step // (4 * threads) + (4 * max(sums - 32, 0) if matrix is None else bands * matrix.slots("b"))
        if threads > _MOST_THREADS or sums + held + (32 if multiplier == "warpgroup" else 16) * bands + 32 > registers:
            continue
        if (
            (matrix and tokens % matrix.columns)
            or (multiplier == "scalar" and sums * max(stages, 2) > 128)
            or (bands == 4 and skinny)
        ):
            continue
        for splits in (1, 2, 3, 4, 6, 8):
            tiling = MatrixTiling(
                multiplier, tokens, bands, waves_n, waves_k, splits, stages * waves_k if skinny else 1, 0, 0, residency
            )
            if (matrix_turns(problem, tiling) * (splits - 1)) * waves_k < problem.steps and waves_k <= problem.steps:
                tiling = replace(tiling, narrows=multiplier == "warpgroup" and 64 <= tokens == problem.tokens <= 128)
                yield tiling
                if splits > 1 and target.has("send") and (splits == 2 or residency == 2):
                    yield replace(tiling, clustered=True)


@lru_cache(4)
def matrix(problem: MatmulProblem, skinny: bool) -> list[Offer]:
    scalar = problem.operand_type is f32
    sizes = ((2, 4, 8) if skinny else (16, 32)) if scalar else (8, 16, 32, 64) if skinny else (64, 128, 256)
    useful = tuple(size for size in sizes if size <= max(2 * problem.tokens, sizes[1]))
    tilings = filter(None, (_with_rings(problem, tiling) for tiling in _shapes(problem, useful, skinny)))
    offers = [Offer(problem.mean(partial(_matrix_seconds, tiling=tiling)), tiling) for tiling in tilings]
    if not offers:
        raise Refusal("no tiling fits the registers and shared memory")
    return offers


def direct(problem: MatmulProblem) -> list[Offer]:
    """The skinny tilings that can read the input where it lies. No launch before them clears a counter."""
    if not (problem.is_integer and problem.input_copies and problem.input_type is f16) or problem.chosen:
        raise Refusal("it needs Hopper, one quantised matrix, default precision, and aligned rows of f16 in memory")
    if problem.columns % PANEL or problem.origins[0].turned:
        raise Refusal(f"it needs rows of a multiple of {PANEL} columns")
    offers = [offer for offer in matrix(problem, True) if offer.setting.multiplier == "wave"]
    return [offer for offer in offers if offer.setting.clustered or offer.setting.splits == 1]
