"""Branch-free, inlined exp and log, so that LLVM can vectorise the loops that call them.

The C library's versions are scalar. These agree with them within 3 units in the last place, except that exp
flushes to zero below 3e-308 and overflows above 8e307.
"""

import math

import numpy as np

from bayesirt._backend.kernels import compile_inline

# Reassociation is disabled, because it would optimise away the deliberate rounding.
_compile_inline = compile_inline(fastmath={"contract"})

# ln(2) in two parts. The high part has few enough bits that its integer multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds to an integer, which is stored in the low bits of the mantissa.
_ROUNDING_CONSTANT = 1.5 * 2**52
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ARTANH_SERIES = tuple(1 / k for k in range(21, 0, -2))
_SQRT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_SMALLEST_NORMAL = float(np.finfo(float).smallest_normal)


@_compile_inline
def exp(x: float) -> float:
    """2^k · exp(r), with |r| at most ln(2)/2."""
    rounded = np.float64(x * (1 / math.log(2)) + _ROUNDING_CONSTANT)
    k = rounded - _ROUNDING_CONSTANT
    r, series = x - k * _LN2_HIGH - k * _LN2_LOW, 0.0
    for coefficient in _EXP_SERIES:
        series = series * r + coefficient
    power = np.int64((rounded.view(np.int64) + 1023) << 52).view(np.float64)
    return 0.0 if x < -708 else np.inf if x > 709 else series * power


@_compile_inline
def log(x: float) -> float:
    """k·ln(2) + 2·artanh((m − 1)/(m + 1)), with m between √½ and √2."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = np.float64(x * 2.0**54 if is_subnormal else x).view(np.int64)
    k = (bits - _SQRT_HALF_BITS) >> 52
    m = np.int64(bits - (k << 52)).view(np.float64)
    s, series = (m - 1) / (m + 1), 0.0
    for coefficient in _ARTANH_SERIES:
        series = series * (s * s) + coefficient
    value = np.int32(k - 54 * is_subnormal) * math.log(2) + 2 * s * series
    return value if (x > 0) & (x < np.inf) else -np.inf if x == 0 else np.nan if x < 0 else x


@_compile_inline
def log1p(x: float) -> float:
    rounded = 1 + x
    rounding_error = (x - (rounded - 1)) / rounded
    return log(rounded) + (rounding_error if abs(rounding_error) < 1 else 0.0)


@_compile_inline
def softplus(x: float) -> float:
    return (x if x > 0 else 0.0) + log1p(exp(-abs(x)))


@_compile_inline
def sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))
