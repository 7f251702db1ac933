"""The matmul route table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from treadle.motifs.formats.layout import TILE_ROWS
from treadle.motifs.matmul import cpu_tilings, dense_tilings, gpu_tilings
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.routing import Edge, Offer, Refusal, RouteTable

Offers = Callable[[MatmulProblem], list[Offer]]


def _preparing(problem: MatmulProblem) -> list[Offer]:
    target = problem.target
    rate = target.bandwidth / 6 if target.is_gpu else 4e9 * min(target.processors, problem.tokens)
    return [Offer(target.launch_seconds + problem.tokens * problem.columns / rate)]


def _quantise(problem: MatmulProblem) -> list[Offer]:
    if not problem.is_integer:
        raise Refusal("exact precision keeps activations in f32" if problem.exact else "the weights are not quantised")
    return _preparing(problem)


def _widen(problem: MatmulProblem) -> list[Offer]:
    if problem.is_integer:
        raise Refusal("quantised weights meet int8 activations unless precision is exact")
    return _preparing(problem)


def _on(gpu: Offers | None, cpu: Offers | None) -> Offers:
    def offers(problem: MatmulProblem) -> list[Offer]:
        if (chosen := gpu if problem.target.is_gpu else cpu) is None:
            raise Refusal(f"it is a {'CPU' if gpu is None else 'GPU'} schedule")
        return chosen(problem)

    return offers


def _doubled(offers: Offers, is_unsuited: Callable[[MatmulProblem], bool]) -> Offers:
    def priced(problem: MatmulProblem) -> list[Offer]:
        return [Offer(offer.seconds * (1 + is_unsuited(problem)), offer.setting) for offer in offers(problem)]

    return priced


def _is_large(problem: MatmulProblem) -> bool:
    is_plain = problem.plain and problem.target.is_gpu
    return problem.matrices == 1 and not is_plain and problem.bands * TILE_ROWS * problem.columns >= 1 << 24


def _vector(offers: Offers) -> Offers:
    """A large matrix is read once for several tokens, even where the estimates are level."""
    return _doubled(offers, lambda problem: problem.tokens > 1 and _is_large(problem))


def _skinny(offers: Offers) -> Offers:
    """One token only streams a large matrix, and past 64 tokens tiled schedules decode each weight fewer times."""
    return _doubled(offers, lambda p: p.tokens > 64 * p.matrices or (p.tokens == 1 and _is_large(p)))


def _fused(offers: Offers) -> Offers:
    return lambda problem: cpu_tilings.preparing_itself(problem, offers(problem))


MATMUL: RouteTable[MatmulProblem] = RouteTable(
    "matmul",
    "input",
    "published",
    [
        Edge(
            "fused_vector",
            "input",
            "published",
            _vector(_on(lambda p: gpu_tilings.vector(p, True), _fused(cpu_tilings.vector))),
            "vector",
        ),
        Edge("fused_skinny", "input", "published", _on(None, _skinny(_fused(cpu_tilings.skinny))), "skinny"),
        Edge("quantise", "input", "prepared rows", _quantise),
        Edge("widen", "input", "prepared rows", _widen),
        Edge("stage", "input", "stages", _on(_preparing, None)),
        Edge(
            "vector",
            "prepared rows",
            "published",
            _vector(_on(lambda p: gpu_tilings.vector(p, False), cpu_tilings.vector)),
            "vector",
        ),
        Edge("skinny", "prepared rows", "published", _on(None, _skinny(cpu_tilings.skinny)), "skinny"),
        Edge("tiled", "prepared rows", "published", _on(None, cpu_tilings.tiled), "tiled"),
        Edge(
            "skinny_matrix", "stages", "published", _on(_skinny(lambda p: gpu_tilings.matrix(p, True)), None), "skinny"
        ),
        Edge("direct_matrix", "input", "published", _on(_skinny(gpu_tilings.direct), None), "skinny"),
        Edge("tiled_matrix", "stages", "published", _on(lambda p: gpu_tilings.matrix(p, False), None), "tiled"),
        *(
            Edge(
                f"{family}_{name}",
                source,
                "published",
                _on(wrap(partial(dense_tilings.offers, skinny=family == "skinny", direct=name == "direct")), None),
                family,
            )
            for name, source in (("direct", "input"), ("dense", "stages"))
            for family, wrap in (("skinny", _skinny), ("tiled", lambda offers: offers))
        ),
    ],
)
