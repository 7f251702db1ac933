"""A GPU in NumPy, which checks every access that a kernel makes. See docs/simulator.md."""

from treadle.runtime.simulator.device import Simulator
from treadle.runtime.simulator.faults import KernelFault
