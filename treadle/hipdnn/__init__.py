"""hipDNN's JSON graphs of pointwise nodes. See docs/pointwise.md."""

from treadle.hipdnn.planning import Plan, Support, plan, support
from treadle.hipdnn.schema import Graph, Node, NodeInputs, NodeOutputs, TensorAttributes, read, write
