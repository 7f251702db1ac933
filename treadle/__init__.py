"""Treadle: compose compute kernels from motifs. Names are imported when they are first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle.errors import DeviceError, InputError, TraceError, TreadleError

if TYPE_CHECKING:
    from treadle.bench.profiles import profile
    from treadle.bench.route_maps import route_map
    from treadle.graph import Spec, row_max, row_sum
    from treadle.lang import motif
    from treadle.loading import load_model
    from treadle.manifest import load_library, route
    from treadle.motifs.custom_core import row_kernel
    from treadle.motifs.formats import Weight, quantize
    from treadle.motifs.rows import op
    from treadle.motifs.rows import op as compile
    from treadle.runtime import Array, synchronize
    from treadle.suite.departures import compare_ops

_HOMES = {
    "treadle.bench.profiles": ["profile"],
    "treadle.bench.route_maps": ["route_map"],
    "treadle.graph": ["Spec", "row_max", "row_sum"],
    "treadle.lang": ["motif"],
    "treadle.manifest": ["load_library", "route"],
    "treadle.loading": ["load_model"],
    "treadle.motifs.custom_core": ["row_kernel"],
    "treadle.motifs.formats": ["Weight", "quantize"],
    "treadle.motifs.rows": ["compile", "op"],
    "treadle.runtime": ["Array", "synchronize"],
    "treadle.suite.departures": ["compare_ops"],
}
_PACKAGES = ["hipdnn", "lang", "motifs", "onnx", "ops"]


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *(name for names in _HOMES.values() for name in names)})


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"treadle.{name}")
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(home), "op" if name == "compile" else name)
            return value
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")
