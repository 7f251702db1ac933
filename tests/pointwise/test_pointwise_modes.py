"""Every mode's values and types."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from pointwise_reference import BINARY, CROSSING, GRADIENTS, UNARY, ulps

import treadle
from treadle import InputError, ops
from treadle.motifs import activations
from treadle.motifs.pointwise import MODES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EVERY = UNARY | BINARY | GRADIENTS
SPECIAL = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4028235e38, -3.4028235e38, 2**15, -100, 88.7])


def operands(mode, x, y, dy):
    return [x] if mode in UNARY else [x, y] if mode in BINARY else [dy, x]


@treadle.op
def every_mode(x, y, dy):
    return [ops.pointwise(mode, *operands(mode, x, y, dy)) for mode in EVERY]


def whole_range(dtype):
    """Every pair of special values, and then every 16-bit value, or for f32 each exponent and the usual range."""
    random = np.random.default_rng(1)
    if dtype is np.float32:
        # The last two come closest of all f32s to a multiple of pi / 2.
        quarters = np.append(np.arange(1, 40000, 13) * np.pi / 2, [16367173 * 2.0**72, 16367173 * 2.0**73])
        parts = [random.integers(0, 2**32, 12000, "u4").view("f4"), random.normal(0, 3, 8000), quarters]
        x = np.concatenate([*parts, random.uniform(-110, 110, 8000)]).astype(dtype)
    else:
        x = np.arange(2**16, dtype="u2").view(dtype)
    first, second = (pairs.ravel().astype(dtype) for pairs in np.meshgrid(SPECIAL, SPECIAL))
    x, y = np.concatenate([first, x]), np.concatenate([second, random.permutation(x)])
    return x, y, random.uniform(-2, 2, x.size).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_each_mode_is_within_its_ulps(kind_of_device, dtype):
    arrays = whole_range(dtype)
    wide = [array.astype(float) for array in arrays]
    for mode, got in zip(EVERY, every_mode(*arrays, device=kind_of_device), strict=True):
        reference, bound = EVERY[mode]
        exact = reference(*operands(mode, *wide))
        assert got.dtype == (bool if exact.dtype == bool else dtype), mode
        least = abs(wide[2]) if mode in CROSSING else 2.0**-118 if bound >= 4 else 0
        errors = ulps(got, exact, least)
        assert errors.max() <= (bound if dtype is np.float32 else 0.54 * bool(bound)), mode
        assert errors[wide[0] > -3].max() <= 16, mode
        if mode not in ("max_op", "min_op", *CROSSING):  # NumPy's own choice between two zeros depends on the chip.
            assert (np.signbit(got.astype(float)) == np.signbit(exact))[exact == 0].all(), mode


def test_every_run_gives_the_same_bits(kind_of_device):
    arrays = whole_range(np.float32)
    first, second = ([got.tobytes() for got in every_mode(*arrays, device=kind_of_device)] for _ in range(2))
    assert first == second


def test_the_table_is_hipdnns_and_shares_the_epilogues_motifs():
    assert len(MODES) == 47 and set(MODES) == {*EVERY, "binary_select", "gen_index"}
    pairs = {"relu": "relu", "silu": "swish", "gelu": "gelu_approx_tanh", "gelu_erf": "gelu", "softplus": "softplus"}
    assert all(activations.UNARY[name] is MODES[f"{mode}_fwd"].function for name, mode in pairs.items())


def test_parameters(kind_of_device):
    clips = {"relu_lower_clip": -1.0, "relu_upper_clip": 2.0, "relu_lower_clip_slope": 0.25}
    settings = [("relu", clips), ("relu", {"relu_upper_clip": 6}), ("relu", {"relu_lower_clip_slope": 0.5})]
    settings += [("relu", {"relu_lower_clip": -np.inf, "relu_upper_clip": 1}), ("relu", {"relu_upper_clip": np.inf})]
    settings += [("elu", {"elu_alpha": 0.5}), ("swish", {"swish_beta": -2.0}), ("softplus", {"softplus_beta": 4.0})]
    calls = [(f"{name}_{way}", given) for name, given in settings for way in ("fwd", "bwd")]
    x, dy = np.arange(-8, 8, 0.125, "f4"), np.full(128, 3, "f4")
    run = treadle.op(lambda x, dy: [ops.pointwise(mode, *operands(mode, x, x, dy), **given) for mode, given in calls])
    for (mode, given), got in zip(calls, run(x, dy, device=kind_of_device), strict=True):
        exact = EVERY[mode][0](*operands(mode, x.astype(float), None, 3.0), **given)
        assert ulps(got, exact, 3.0 * (mode in CROSSING)).max() <= EVERY[mode][1], mode


def test_gelu_does_not_overflow():
    assert ops.pointwise("gelu_approx_tanh_fwd", np.float32([-100, -14, 11, 40])).tolist() == [0, 0, 11, 40]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.bool_])
def test_integers_and_booleans_match_numpy(kind_of_device, dtype):
    x, y = np.random.default_rng(2).integers(0, 2**64, (2, 67), "u8").astype(dtype)
    x[::3], y[::2] = 0, x[::2]
    modes = [*(mode for mode in BINARY if mode != "div"), "abs", "floor", "ceil", "identity", "logical_not", "neg"]
    modes = [mode for mode in modes if dtype is not np.bool_ or mode not in ("sub", "neg")]
    run = treadle.op(lambda x, y: [ops.pointwise(mode, *operands(mode, x, y, x)) for mode in modes])
    for mode, got in zip(modes, run(x, y, device=kind_of_device), strict=True):
        np.testing.assert_array_equal(got, EVERY[mode][0](*operands(mode, x, y, x)), strict=True, err_msg=mode)


def test_comparisons_across_types_match_numpy(kind_of_device):
    large, signed = np.uint64([[0], [1], [2**63 - 1], [2**63], [2**64 - 1]]), np.int64([-1, 0, 1, 2**63 - 1])
    odd, small = np.int32([2**24, 2**24 + 1]), np.int8([-128, 1, 127])
    pairs = [(large, signed), (small, large), (large, -1), (2**63, signed), (small, -(2**70))]
    pairs += [(odd, np.float32([2**24])), (odd, 2**24 + 0.5), (small, 1 + 1e-9)]
    calls = list(itertools.product(["cmp_eq", "cmp_lt"], range(0, 2 * len(pairs), 2)))
    flat = [operand for pair in pairs for operand in pair]
    run = treadle.op(lambda *flat: [ops.pointwise(mode, *flat[place : place + 2]) for mode, place in calls])
    for (mode, place), got in zip(calls, run(*flat, device=kind_of_device), strict=True):
        np.testing.assert_array_equal(got, BINARY[mode][0](*flat[place : place + 2]), strict=True)


@pytest.mark.parametrize(
    ("mode", "inputs", "expected"),
    [
        ("sub", ([[10], [20]], [1, 2, 3]), np.int64([[9, 8, 7], [19, 18, 17]])),
        ("sub", (10, np.int8([1, 2])), np.int8([9, 8])),
        ("add", (np.uint8([200]), np.int8([-1])), np.int16([199])),
        ("add", (np.float16([1]), np.ones(1, ml_dtypes.bfloat16)), np.float32([2])),
        ("add", (np.float64([1]), 1e-12), np.float64([1 + 1e-12])),
        ("mul", (np.int32([3]), 0.5), np.float32([1.5])),
        ("mul", (np.float16([2**-10]), 2.0**20), np.float16([1024])),
        ("div", (np.int32([1]), np.int32([4])), np.float32([0.25])),
        ("cmp_eq", (np.float16([0.1]), 0.1), np.array([True])),
        ("cmp_lt", (np.uint8([0, 255]), 300), np.array([True, True])),
        ("relu_fwd", (np.int32([-3, 2**24 + 1]),), np.int32([0, 2**24 + 1])),
        ("add", (np.array(2, "f4"), 1), np.array(3, "f4")),
        ("binary_select", (np.float16([1, 2]), -np.inf, np.array([True, False])), np.float16([1, -np.inf])),
        ("binary_select", (np.int64([2**60 + 1, 1]), 0, np.float32([np.nan, -0.0])), np.int64([2**60 + 1, 0])),
    ],
)
def test_types(mode, inputs, expected):
    np.testing.assert_array_equal(ops.pointwise(mode, *inputs), expected, strict=True)


X = np.ones((2, 3), "f4")


@pytest.mark.parametrize(
    ("mode", "inputs", "options", "message"),
    [
        ("addd", (X, X), {}, "unknown mode 'addd'. Did you mean 'add'"),
        ("add", (X,), {}, "add takes 2 inputs, not 1"),
        ("abs", (X, X), {}, "abs takes 1 input, not 2"),
        ("binary_select", (X, X, X, X), {}, "takes 3 inputs, not 4"),
        ("add", (None, X), {}, "input 0 of add must be an array"),
        ("add", (X, X.T), {}, "do not broadcast"),
        ("add", (X, X), {"elu_alpha": 2.0}, "add has no parameter elu_alpha"),
        ("elu_fwd", (X,), {"elu_alpha": "2"}, "elu_alpha must be a finite number"),
        ("elu_fwd", (X,), {"elu_alpha": 1e39}, "elu_alpha, as a float32, must be"),
        ("relu_fwd", (X,), {"relu_upper_clip": X}, "relu_upper_clip must be a finite number"),
        ("relu_fwd", (X,), {"relu_lower_clip": np.inf}, "relu_lower_clip must be a finite number"),
        ("softplus_fwd", (X,), {"softplus_beta": 0}, "above 0"),
        ("relu_fwd", (X,), {"relu_upper_clip": -1}, "is above relu_upper_clip"),
        ("gen_index", (X,), {}, "needs one axis"),
        ("gen_index", (X,), {"axis": 2}, "has 2 axes"),
        ("gen_index", (X,), {"axis": -3}, "at least -2"),
        ("exp", (X.astype(float),), {}, "no float64 form"),
        ("neg", (X > 0,), {}, "booleans"),
        ("add", (X.astype("i1"), 300), {}, "300 does not fit int8"),
        ("abs", (X,), {"out": np.lib.stride_tricks.as_strided(np.ones(4, "f4"), (2, 3), (4, 4))}, "overlaps itself"),
        ("add", (np.broadcast_to(X[0, 0], (2**32, 1)), np.broadcast_to(X[0, 0], 2**32)), {}, "count overflows"),
    ],
)
def test_refusals(mode, inputs, options, message, loaded):
    with pytest.raises(InputError, match=message):
        ops.pointwise(mode, *inputs, **options)
    assert not loaded
