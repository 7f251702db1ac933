"""Graphs of motifs: tracing, fusing, planning and calling them. Nothing here names a particular motif."""

from treadle.graph.binding import BoundCall
from treadle.graph.compiled import Compiled
from treadle.graph.fusion import Finish, Group
from treadle.graph.lowering import Arguments, Lowering
from treadle.graph.nodes import IndexCheck, Node, Resident, current_graph
from treadle.graph.operations import Core, Hook, Map, Reduce, Store
from treadle.graph.plan import Plan
from treadle.graph.signature import Spec
from treadle.graph.sizes import Extent, Size, ceil_div, example, least, most, product, same, size_class
from treadle.graph.tensor import (
    Tensor,
    apply,
    as_tensor,
    constant,
    elementwise,
    full,
    kept,
    positions_along,
    row_max,
    row_sum,
)
from treadle.graph.terms import Apply, Cursor, Dimension, Laid, Operand, Strided, Term, dimension, grain_of, walk
