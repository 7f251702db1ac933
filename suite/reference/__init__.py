"""What an op should give: its unfused graph in float64, with the rounding that its promises allow."""

from treadle.suite.reference.estimate import SPREAD, Estimate, q8_as_floats
from treadle.suite.reference.interpreter import Expected, flatten, from_function, interpret
