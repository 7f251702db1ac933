"""Chips, their instruction records, and the compiler."""

from treadle.targets.batch import compile_all, usable_cores
from treadle.targets.catalogue import find_target, target_names
from treadle.targets.compiler import Module
