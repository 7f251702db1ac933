"""`treadle route`."""

import json
from typing import Annotated

from typer import Option

from treadle.cli import options, plots


def route(
    op: options.Op,
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    size: options.Sizes = None,
    weight: options.WeightFormat = None,
    dtype: options.DataType = None,
    variant: options.Variant = "plain",
    family: options.Family = None,
    precision: options.Precision = None,
    target: options.TargetName = "host",
    manifest: options.ManifestFile = None,
    routes: options.RoutesFile = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    plot: plots.Plot = None,
) -> None:
    """Print the route that an op takes, and why each other one lost. --plot draws the routes for every M."""
    plots.check_plot(plot)
    from treadle.manifest.questions import describe_call, route_of

    call = describe_call(
        op, options.dimensions(size, m=m, n=n, k=k), weight, dtype, variant, family, precision, manifest
    )
    with options.tuned_routes(routes):
        chosen = route_of(call, target)
        if plot:
            from treadle.bench.route_maps import RouteMap

            RouteMap(call, target).plot(plot)
    print(json.dumps(chosen.as_json(), indent=2) if as_json else chosen.explain())
