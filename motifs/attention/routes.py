"""Attention's route table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.lang import DType, Target, bf16, f16, f32, ring_bytes, u8
from treadle.lang.tiles import PANEL
from treadle.motifs.attention.clustered import MOST_IN_CLUSTER
from treadle.motifs.attention.gpu_matrix import WAVE_ROWS, AttentionTiling
from treadle.routing import Edge, Offer, Refusal, RouteTable

MOST_SPLITS = 128
#: The pipelined schedule holds a multiprocessor alone, so it pays only with this many rows for each one.
PIPELINED_ROWS = 256


@dataclass(frozen=True)
class AttentionProblem:
    target: Target
    #: The powers of two at or above the numbers of sequences, of tokens in each, and of keys that a cache holds.
    sequences: int
    tokens: int
    keys: int
    group: int
    kv_heads: int
    size: int
    types: tuple[DType, DType, DType]
    exact: bool
    #: The number of splits, if the caller chose it.
    splits: int | None
    #: The caches are 16-bit values in aligned runs, which Hopper can copy as boxes.
    copies: bool

    def __str__(self) -> str:
        heads = f"{self.group * self.kv_heads}/{self.kv_heads} heads of {self.size}"
        return f"T<={self.tokens} S<={self.keys} {heads}, {self.types[1]} cache on {self.target.name}"

    @property
    def operand_type(self) -> DType:
        return bf16 if self.types[1] is bf16 else f16


@dataclass(frozen=True)
class AttentionSetting:
    """A block's rows, the keys that it takes in a step, and what else the schedule needs."""

    rows: int
    keys: int
    threads: int
    tiling: AttentionTiling | None = None
    splits: int = 1
    #: On a CPU: the rows in a register tile.
    width: int = 0

    def __str__(self) -> str:
        return (
            f"{self.tiling or f'{self.rows} rows by {self.keys} keys'}{f', {self.splits} splits' * (self.splits > 1)}"
        )


#: A schedule's setting for a problem, and the rate of its arithmetic as a share of the target's f32 rate.
Choice = Callable[[AttentionProblem], tuple[AttentionSetting, float]]


def _vector(problem: AttentionProblem) -> tuple[AttentionSetting, float]:
    target, most = problem.target, 4 if problem.target.is_gpu else problem.target.registers // 4
    tiles = -(-problem.group // most)
    rows = -(-problem.group // tiles)
    if target.is_gpu:
        return AttentionSetting(rows, 4, 4 * target.wave), 0.15
    return AttentionSetting(rows, 64, 1), 0.45


def _suits_matrix_units(problem: AttentionProblem) -> bool:
    """They need two like caches of 16 bits or less, and they round the queries and the weights."""
    _, k, v = problem.types
    narrow = k is v and k is not f32 and problem.operand_type in problem.target.matrices
    return narrow and not problem.exact and problem.size % 8 == 0 and problem.size <= 256


def _in_f32(problem: AttentionProblem, rows: int) -> tuple[AttentionSetting, float]:
    """Many rows without matrix units: a GPU reads each key for more rows, and a CPU turns its lanes across them."""
    target = problem.target
    if target.is_gpu:
        roomy = problem.size <= 256 and target.shared_bytes > 1 << 16
        return AttentionSetting(min(rows, 8 if roomy else 4), 2, 4 * target.wave), 0.16
    width = target.lanes * min(-(-rows // target.lanes), target.registers // 8 + (target.registers == 16))
    return AttentionSetting(width * max(1, rows // width), 64, 1, width=width), 0.75 * rows / (rows + 24)


def _within_registers(problem: AttentionProblem, tiling: AttentionTiling, columns: int) -> AttentionTiling:
    """Without asynchronous copies, the next keys and values wait in registers, and compete with the queries."""
    target, matrix = problem.target, problem.target.matrices[problem.operand_type]
    room = target.registers - 96 - WAVE_ROWS * (columns + 2 * tiling.keys) // target.wave
    queries = columns // matrix.depth * matrix.slots("a") // 2
    waiting = 3 * tiling.keys * columns // (2 * tiling.waves_m * target.wave)  # With their addresses.
    if waiting > room:
        return replace(tiling, slots=1, holds_queries=queries <= room)
    return replace(tiling, holds_queries=queries + waiting <= room)


def _fitted(problem: AttentionProblem, tiling: AttentionTiling) -> AttentionSetting:
    """Shrinks a tiling until its rings, queries and results fit shared memory."""
    target, columns = problem.target, -(-problem.size // PANEL) * PANEL
    while True:
        rows, keys = tiling.waves_m * WAVE_ROWS, tiling.waves_k * tiling.keys
        ring = ring_bytes(4 * keys * columns, tiling.slots, target.has("copy_async"))
        waves = tiling.waves_m * tiling.waves_k
        needed = max(ring + rows * (2 * columns + 4) + waves * 2048 + 1024, waves * WAVE_ROWS * 4 * (columns + 4))
        if needed <= target.shared_bytes:
            tiling = tiling if target.has("copy_async") else _within_registers(problem, tiling, columns)
            return AttentionSetting(
                rows,
                keys,
                waves * target.wave,
                replace(tiling, residency=min(tiling.residency, target.shared_bytes // needed)),
            )
        if tiling.slots > 2:
            tiling = replace(tiling, slots=tiling.slots - 1)
        elif tiling.keys > target.matrices[problem.operand_type].depth:
            tiling = replace(tiling, keys=tiling.keys // 2)
        elif waves > 1:
            tiling = replace(tiling, waves_m=-(-tiling.waves_m // 2), waves_k=-(-tiling.waves_k // 2))
        else:
            raise Refusal("no tiling fits shared memory")


def _skinny(problem: AttentionProblem) -> tuple[AttentionSetting, float]:
    if not _suits_matrix_units(problem):
        return _in_f32(problem, 6 if problem.target.is_gpu else 16)
    keys = max(
        16 if problem.size > 64 or problem.types[1] is u8 else 32, problem.target.matrices[problem.operand_type].depth
    )
    # With few keys, a short ring leaves room for the next launch's blocks, which would otherwise crowd together.
    slots = 6 if 1024 < problem.keys <= 8192 else 3 + (problem.keys > 256 or problem.sequences > 4)
    return _fitted(problem, AttentionTiling(1, 4, keys, slots, early_keys=256, lingers=problem.keys > 8192)), 2.5


def _tiled(problem: AttentionProblem) -> tuple[AttentionSetting, float]:
    target = problem.target
    if not _suits_matrix_units(problem):
        return _in_f32(problem, 96)
    warpgroups, is_small = target.has("warpgroup_multiply"), problem.size <= 128
    keys = 64 if is_small and problem.types[1] is not u8 else 32
    rows = problem.sequences * problem.kv_heads * problem.tokens * problem.group
    is_long = problem.keys > 1024 and rows >= PIPELINED_ROWS * target.processors
    if warpgroups and is_small and problem.copies and is_long:
        return AttentionSetting(128, 64, 384, AttentionTiling(8, 1, 64, 4, True, producers=4)), 10
    # Two blocks on a multiprocessor fall out of step, so that one's softmax runs beside the other's products.
    return _fitted(problem, AttentionTiling(4, 1, keys, 2, warpgroups, 1 + is_small)), 8 if warpgroups else 4


def _clustered(problem: AttentionProblem) -> tuple[AttentionSetting, float]:
    if not problem.target.has("send") or not _suits_matrix_units(problem) or problem.size > 128:
        raise Refusal("it needs Hopper's clusters, and heads of up to 128 that suit the matrix units")
    if (problem.splits or 0) > MOST_IN_CLUSTER:
        raise Refusal(f"a cluster has at most {MOST_IN_CLUSTER} blocks")
    return _skinny(problem)


def _offers(choose: Choice, split: bool) -> Callable[[AttentionProblem], list[Offer]]:
    def offers(problem: AttentionProblem) -> list[Offer]:
        target, (setting, share) = problem.target, choose(problem)
        if problem.splits is not None and split != (problem.splits > 1):
            raise Refusal(f"splits={problem.splits} was asked for")
        blocks = problem.sequences * problem.kv_heads * -(-problem.tokens * problem.group // setting.rows)
        places = target.processors
        wanted = (places if target.is_gpu else 4 * places) // blocks
        splits = problem.splits or (min(wanted, problem.keys // 128, MOST_SPLITS) if split else 1)
        if choose is _clustered and not problem.splits:
            splits = 1 << max(min(wanted, problem.keys // setting.keys, 8), 1).bit_length() - 1
        if split and splits < 2:
            raise Refusal("there are enough blocks, or too few keys, without splitting")
        elements = 2 * problem.keys * problem.size / splits
        arithmetic = 2 * setting.rows * elements / (share * target.flops / places)
        loading = (
            elements
            * problem.types[1].size
            / (target.bandwidth / places * (2.5 if blocks * splits < places / 2 and target.is_gpu else 1))
        )
        rounds = -(-blocks * splits // places)
        return [
            Offer(
                target.launch_seconds + rounds * (max(arithmetic, loading) + min(arithmetic, loading) / 2),
                replace(setting, splits=splits),
            )
        ]

    return offers


_FAMILIES: dict[str, Choice] = {"vector": _vector, "skinny": _skinny, "tiled": _tiled}

ATTENTION: RouteTable[AttentionProblem] = RouteTable(
    "attention",
    "queries",
    "published",
    [
        *(
            Edge(f"attend_{name}", "queries", "published", _offers(choose, False), name)
            for name, choose in _FAMILIES.items()
        ),
        *(
            Edge(f"split_{name}", "queries", "split partials", _offers(choose, True), name)
            for name, choose in _FAMILIES.items()
        ),
        Edge("cluster_skinny", "queries", "published", _offers(_clustered, True), "skinny"),
        Edge("merge", "split partials", "published", lambda problem: [Offer(problem.target.launch_seconds)]),
    ],
)
