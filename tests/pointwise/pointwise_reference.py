"""Each mode in float64 NumPy, from its definition, and the ulps within which docs/pointwise.md says it stays."""

import math

import ml_dtypes
import numpy as np

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))
RATE, CUBIC = math.sqrt(2 / math.pi), 0.044715


def logistic(x):
    return 1 / (1 + np.exp(-x))


def below(x):
    return erfc(-x / math.sqrt(2)) / 2


def relu(x, relu_lower_clip=0.0, relu_upper_clip=np.inf, relu_lower_clip_slope=0.0):
    low = relu_lower_clip
    under = relu_lower_clip_slope * (x - low) + low if relu_lower_clip_slope else low
    return np.where(x <= low, under, np.where(x >= relu_upper_clip, relu_upper_clip, x))


def relu_bwd(dy, x, relu_lower_clip=0.0, relu_upper_clip=np.inf, relu_lower_clip_slope=0.0):
    return dy * np.select([x > relu_upper_clip, x > relu_lower_clip], [0, 1], relu_lower_clip_slope)


def gelu_tanh_bwd(dy, x):
    inner = RATE * (x + CUBIC * x**3)
    return dy * (logistic(2 * inner) + x / 2 / np.cosh(inner) ** 2 * RATE * (1 + 3 * CUBIC * x * x))


def swish_bwd(dy, x, swish_beta=1.0):
    z = swish_beta * x
    return dy * (logistic(z) + z * logistic(z) * logistic(-z))


#: The reference and the bound in f32 ulps. Half an ulp is correct rounding.
UNARY = {
    "abs": (np.abs, 0),
    "ceil": (np.ceil, 0),
    "floor": (np.floor, 0),
    "identity": (lambda x: x, 0),
    "neg": (np.negative, 0),
    "logical_not": (np.logical_not, 0),
    "relu_fwd": (relu, 0),
    "reciprocal": (np.reciprocal, 0.5),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "exp": (np.exp, 2),
    "log": (np.log, 2),
    "sin": (np.sin, 2),
    "tan": (np.tan, 4),
    "erf": (erf, 3),
    "tanh_fwd": (np.tanh, 3),
    "sigmoid_fwd": (logistic, 3),
    "elu_fwd": (lambda x, elu_alpha=1.0: np.where(x > 0, x, elu_alpha * np.expm1(x)), 2),
    "softplus_fwd": (lambda x, softplus_beta=1.0: np.logaddexp(0, softplus_beta * x) / softplus_beta, 4),
    "swish_fwd": (lambda x, swish_beta=1.0: x * logistic(swish_beta * x), 4),
    "gelu_fwd": (lambda x: x * below(x), 8),
    "gelu_approx_tanh_fwd": (lambda x: x * logistic(2 * RATE * (x + CUBIC * x**3)), 256),
}
BINARY = {
    "add": (np.add, 0.5),
    "sub": (np.subtract, 0.5),
    "mul": (np.multiply, 0.5),
    "div": (np.divide, 0.5),
    "add_square": (lambda x, y: x + y * y, 0.5),
    "max_op": (np.maximum, 0),
    "min_op": (np.minimum, 0),
    "cmp_eq": (np.equal, 0),
    "cmp_neq": (np.not_equal, 0),
    "cmp_gt": (np.greater, 0),
    "cmp_ge": (np.greater_equal, 0),
    "cmp_lt": (np.less, 0),
    "cmp_le": (np.less_equal, 0),
    "logical_and": (np.logical_and, 0),
    "logical_or": (np.logical_or, 0),
}
GRADIENTS = {
    "relu_bwd": (relu_bwd, 0),
    "sigmoid_bwd": (lambda dy, x: dy * (logistic(x) * logistic(-x)), 5),
    "tanh_bwd": (lambda dy, x: dy * np.cosh(x) ** -2, 5),
    "elu_bwd": (lambda dy, x, elu_alpha=1.0: dy * np.where(x > 0, 1, elu_alpha * np.exp(x)), 3),
    "softplus_bwd": (lambda dy, x, softplus_beta=1.0: dy * logistic(softplus_beta * x), 4),
    "swish_bwd": (swish_bwd, 4),
    "gelu_bwd": (lambda dy, x: dy * (below(x) + x * np.exp(-x * x / 2) / math.sqrt(math.tau)), 4),
    "gelu_approx_tanh_bwd": (gelu_tanh_bwd, 4),
}
#: These slopes cross zero, so their error is counted in ulps of dy.
CROSSING = ("swish_bwd", "gelu_bwd", "gelu_approx_tanh_bwd")


@np.errstate(all="ignore")
def ulps(got, exact, least=0.0):
    """The error of each element. A NaN or an infinity that differs is infinitely wrong."""
    if exact.dtype == bool:
        assert got.dtype == bool
        return np.where(got == exact, 0, np.inf)
    kind, nearest, got = ml_dtypes.finfo(got.dtype), exact.astype(got.dtype).astype(float), got.astype(float)
    size = np.maximum(np.maximum(abs(exact), least), float(kind.tiny))
    error = abs(got - exact) / np.ldexp(float(kind.eps) / 2, np.frexp(size)[1])
    alike = (got == nearest) | (np.isnan(got) & np.isnan(nearest))
    return np.where(np.isfinite(nearest) & np.isfinite(got), error, np.where(alike, 0, np.inf))
