"""Formulas as a textbook gives them, computed in the array's own type."""

from collections.abc import Callable, Mapping

import numpy as np

from parity.backend import Array, Backend, Call, Kernel, Provenance, Unsupported

KERNELS: dict[str, Callable[..., Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "isru": lambda x, alpha: x / np.sqrt(1 + alpha * x * x),
}


class Textbook(Backend):
    summary = "textbook formulas in numpy"

    def __init__(self, options: Mapping[str, str]) -> None:
        self.provenance = Provenance("numpy", np.__version__, "textbook formula")

    def kernel(self, call: Call) -> Kernel:
        if call.activation not in KERNELS:
            raise Unsupported("it has no such formula")
        if call.direction != "forward" or call.dtype == "bfloat16":
            raise Unsupported("it has no gradients and no bfloat16")
        formula = KERNELS[call.activation]
        return Kernel(lambda x: formula(x, **call.params), self.provenance)
