"""Three mistakes in a kernel, and what Treadle says of each. One shows while tracing, and two in the simulator."""

import numpy as np

import treadle
from treadle.lang import f32, shared


@treadle.row_kernel
def positive_part(result, x):
    for column in x.columns():
        if x[column] > 0:  # Python's `if` runs while tracing. This needs `when` or `select`.
            result[column] = x[column]


@treadle.row_kernel
def differences(result, x):
    for column in x.columns():
        result[column] = x[column + 1] - x[column]  # The last column has no neighbour.


@treadle.row_kernel
def mirror(result, x):
    cells = shared(f32, x.width)
    for column in x.columns():
        cells[column] = x[column]
    for column in x.columns():
        result[column] = cells[x.width - 1 - column]  # A barrier must come between the loops.


for kernel in (positive_part, differences, mirror):
    try:
        kernel(np.ones((2, 64), np.float32), device="sim:sm_90")
    except treadle.TreadleError as error:
        print(f"{kernel.__name__}: {error}\n")
