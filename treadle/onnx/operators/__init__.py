"""ONNX's operators as compositions of ops and motifs. Importing a module enters its operators in the table."""

from treadle.onnx.operators import (
    attention,
    casts,
    grouped_query,
    indexing,
    norms,
    pointwise,
    products,
    quantised,
    reductions,
    shapes,
)
