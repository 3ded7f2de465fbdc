"""Sound formulas for tests to build kernels from."""

import numpy as np
from scipy.special import erf, expit, ndtr

__all__ = ["erf", "gelu", "sigmoid", "softplus", "softrelu", "wide"]


def wide(function):
    """A kernel that computes in float64 and rounds to its input's type."""
    return lambda x, *rest: np.asarray(function(x.astype(np.float64))).astype(x.dtype)


def sigmoid(x):
    return np.where(x < -700, np.exp(x), expit(x))


def softplus(x):
    return np.logaddexp(0, x)


def softrelu(x):
    return np.where(x > 20, x, softplus(x))


def gelu(x):
    return x * ndtr(x)
