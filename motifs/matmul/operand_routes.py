"""The route table for operands that are computed or column-major: every matmul route, with or without a pass first."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from treadle.motifs.matmul.gpu_dense import DenseTiling
from treadle.motifs.matmul.origins import Origin
from treadle.motifs.matmul.problem import MatmulProblem
from treadle.motifs.matmul.routes import MATMUL
from treadle.routing import Edge, Offer, Refusal, RouteTable

COMBINE = "combine"


def _wants_copies(problem: MatmulProblem) -> bool:
    narrow = not problem.is_quantised and problem.operand_type.bits == 16
    return narrow and problem.target.has("copy_box") and problem.columns % 8 == 0


def moved(problem: MatmulProblem) -> tuple[bool, bool]:
    """Whether the pass rewrites the input, and the weights. A CPU's loader is at its best on column-major ones."""
    x, w = problem.origins
    if _wants_copies(problem):
        is_copied = problem.input_copies and not x.codes
        awkward = not is_copied and (x.turned or problem.input_type is problem.operand_type), not problem.weights_copy
    else:
        awkward = x.turned, w.turned and problem.target.is_gpu
    return x.elementwise and awkward[0], problem.plain and (w.computed or awkward[1])


def after_combining(problem: MatmulProblem) -> MatmulProblem:
    """The pass writes rows, except that weights which can be copied as columns stay columns."""
    (x, w), copies = moved(problem), _wants_copies(problem)
    stays = copies and problem.origins[1].turned and problem.shapes[0].arrangement.rows % 8 == 0
    weights = Origin(problem.operand_type.size, turned=True) if stays else Origin()
    return replace(
        problem,
        origins=(Origin() if x else problem.origins[0], weights if w else problem.origins[1]),
        input_copies=copies if x else problem.input_copies,
        weights_copy=copies if w else problem.weights_copy,
    )


def _combining(problem: MatmulProblem) -> list[Offer]:
    if not any(moved(problem)):
        raise Refusal("the operands are best read where they lie")
    size, counts = problem.input_type.size, (problem.tokens * problem.columns, problem.weights * problem.matrices)
    traffic = sum(
        n * (max(o.reads, size) + size) for n, o, move in zip(counts, problem.origins, moved(problem)) if move
    )
    return [Offer(problem.target.launch_seconds + traffic / problem.target.bandwidth)]


def _in_loader(edge: Edge[MatmulProblem], problem: MatmulProblem) -> list[Offer]:
    """Each tile of tokens combines the weights anew. A gathered element costs about eight of its neighbours."""
    (x, w), target = problem.origins, problem.target
    gathering = 8 * x.turned * x.reads * problem.tokens * problem.columns * edge.source.endswith("input")
    each = max(w.reads * (8 if w.turned and target.is_gpu else 1) - problem.shapes[0].format.size, 0) * problem.weights

    def extra(setting: object) -> float:
        if isinstance(setting, DenseTiling):
            return 0
        slots = getattr(setting, "tokens" if target.is_gpu else "slots", 1)
        return (gathering + each * problem.tiles(slots) * bool(edge.family)) / target.bandwidth

    return [Offer(offer.seconds + extra(offer.setting), offer.setting) for offer in edge.offers(problem)]


def _after_pass(edge: Edge[MatmulProblem]) -> Edge[MatmulProblem]:
    return Edge(
        f"combined_{edge.name}",
        f"combined {edge.source}",
        edge.goal if edge.goal == MATMUL.goal else f"combined {edge.goal}",
        lambda problem: _in_loader(edge, after_combining(problem)),
        edge.family,
    )


GEMM: RouteTable[MatmulProblem] = RouteTable(
    "gemm",
    MATMUL.start,
    MATMUL.goal,
    [
        *(replace(edge, offers=partial(_in_loader, edge)) for edge in MATMUL.edges),
        Edge(COMBINE, MATMUL.start, f"combined {MATMUL.start}", _combining),
        *map(_after_pass, MATMUL.edges),
    ],
)
