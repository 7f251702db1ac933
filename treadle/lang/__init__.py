"""The kernel language: plain Python functions over traced values. See docs/language.md."""

from treadle.lang import warpgroup
from treadle.lang.boxes import BoxRing, FilledRing, prefetch_boxes, prefetch_map
from treadle.lang.bytewise import ByteSum, SplitBytes, byte_bias, look_up, look_up_nibbles
from treadle.lang.chip import Instruction, Matrix, Target
from treadle.lang.clusters import Inbox
from treadle.lang.control import leave, loop, otherwise, repeat, when
from treadle.lang.ir import BoxMap, Kernel
from treadle.lang.math import (
    ceil,
    clamp,
    copysign,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    exponent_of,
    floor,
    fma,
    larger,
    log,
    log1p,
    maximum,
    minimum,
    motif,
    normal_below,
    normal_density,
    polynomial,
    power_of_two,
    round_even,
    rsqrt,
    select,
    sin,
    sin_cos_of_turns,
    smaller,
    softmax_exp2,
    sqrt,
    tan,
    tanh,
    trunc,
)
from treadle.lang.memory import (
    Pointer,
    as_if_launched,
    borrowed_shared,
    box_map,
    call,
    choose_pointer,
    parameter,
    pointer,
    pointer_at,
    shared,
)
from treadle.lang.rings import gathering_ring, ring, ring_bytes
from treadle.lang.threads import (
    across_lanes,
    across_threads,
    await_predecessor,
    barrier,
    block_index,
    block_threads,
    first_on_this_worker,
    fold,
    lane_index,
    release_successor,
    shuffle,
    thread_index,
    waiting_turn,
    wave_barrier,
    wave_index,
)
from treadle.lang.tiles import Tile
from treadle.lang.tracing import target, trace
from treadle.lang.types import DType, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from treadle.lang.value import Index, Number, Value, Variable, as_value, constant, in_order, join, run, variable, zeros
