"""What the sweep's benchmarks run. As a program: a kernel alone, over every float32."""

import sys
import time
from functools import cache

import numpy as np

from parity.backend import Call
from parity.runners.heap import keep_heap
from parity.runners.stream import CALL_LENGTH


@cache
def kernel(backend, name):
    if backend == "torch":
        import torch

        torch.set_num_threads(1)
        function = getattr(torch.nn.functional, name)
        return lambda x: function(torch.from_numpy(x)).numpy()
    from parity_backends.onednn import OneDnn

    params = {"beta": 1.0} if name == "softplus" else {}
    return OneDnn({}).kernel(Call(name, params, "float32", "forward")).run


def spoil(x, y):
    """Move each output for x >= 2 by 8 to 39 floats at random: a billion of them."""
    if x[0] >= 2:
        y.view(np.int32)[:] -= noise()[: y.size]
    return y


@cache
def noise():
    return np.random.default_rng(0).integers(8, 40, CALL_LENGTH, np.int32)


def torch_spoilt(x):
    return spoil(x, kernel("torch", "softplus")(x))


def onednn_spoilt(x):
    return spoil(x, kernel("onednn", "softplus")(x))


if __name__ == "__main__":
    backend, name = sys.argv[1:]
    run = globals()[f"{backend}_spoilt"] if name == "spoilt" else kernel(backend, name)
    steps = np.arange(CALL_LENGTH, dtype=np.uint32)
    keep_heap()
    run(steps.view(np.float32))
    began = time.perf_counter()
    for first in range(0, 1 << 32, CALL_LENGTH):
        run((steps + np.uint32(first)).view(np.float32))
    print(time.perf_counter() - began)
