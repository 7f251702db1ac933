"""Devices, their memory, and running programs on them."""

from treadle.runtime.arrays import Array
from treadle.runtime.device import Buffer, Device, Function, Program, Schedule, Step, trace_schedule
from treadle.runtime.registry import best_device, device_names, open_device, synchronize
