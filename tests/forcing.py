"""Taking a matmul route that the estimates would pass over, as they often do with the simulator's four processors."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from treadle.motifs.matmul.operand_routes import GEMM
from treadle.motifs.matmul.routes import MATMUL
from treadle.routing import RouteTable
from treadle.tuning.candidates import traits_of


@contextmanager
def forced(kernel, **traits):
    """New plans take the likeliest choice on offer with these traits, named as in a sweep. It yields their routes."""
    wanted, routes = {"kernel": kernel, **traits}.items(), []

    def route(table, problem, family=None):
        choice = next((choice for choice in table.choices(problem) if wanted <= traits_of(choice).items()), None)
        assert choice, f"{problem} has no choice with {dict(wanted)}"
        with patch.dict(table.measured, {problem: (choice.edge, choice.setting)}):
            routes.append(RouteTable.route(table, problem))
        return routes[-1]

    with ExitStack() as stack:
        for table in MATMUL, GEMM:
            stack.enter_context(patch.object(table, "route", partial(route, table)))
        yield routes
    assert routes, "no product was planned"
