"""oneDNN's softmax and RNN primitives."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_uint
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backend import Array, Call, Kernel, Provenance
from parity.core.format import FORMATS
from parity.core.rnn_weights import ORDERS, reordered
from parity.layout import aligned_copy, poisoned

from . import composed, dnnl
from .dnnl import DIFF_DST, DIFF_SRC, DST, FORWARD_TRAINING, SRC, WEIGHTS, Workspace

_SOFTMAXES = {"softmax": 0x30000, "log_softmax": 0x30001}
_GATES = {"lstm": "ifco", "gru": "zrh"}
_FORWARD_INFERENCE, _LEFT_TO_RIGHT, _WEIGHTS_ITER, _BIAS = 96, 1, 34, 41

Ran = tuple[Any, str]
"""The outputs, and the name of the implementation."""


def kernel(library: dnnl.Library, call: Call, provenance: Provenance) -> Kernel | None:
    """A primitive is made for each call, since it is for one shape."""
    function: Callable[..., Ran] = _softmax if call.activation in _SOFTMAXES else _cell
    if call.activation not in (*_SOFTMAXES, *_GATES):
        return None
    primitive = {"gru": "lbr_gru"}.get(call.activation, call.activation)
    ran = [replace(provenance, details=(primitive,), portable=call.dtype == "float32")]

    def run(x: Array, **rest: Any) -> Any:
        with Workspace(library, call.dtype) as space:
            outputs, implementation = function(space, call, x, **rest)
        ran[0] = replace(ran[0], kernel=implementation)
        return outputs

    whole = composed.tempered(run, call) if function is _softmax else run
    return Kernel(whole, ran[0], lambda: ran[0])


def _softmax(
    space: Workspace, call: Call, x: Array, dy: Array | None = None, axis: int = -1
) -> Ran:
    data, algorithm, axis = (
        space.layout(dnnl.form_of(x)),
        _SOFTMAXES[call.activation],
        axis % x.ndim,
    )
    y, dx = (poisoned(x.shape, x.dtype) for _ in range(2))
    forward = space.descriptor("softmax_forward", FORWARD_TRAINING, algorithm, data, data, axis)
    space.execute(space.primitive(forward), {SRC: x, DST: y})
    if dy is None:
        return y, space.implementation(forward)
    backward = space.descriptor("softmax_backward", algorithm, data, data, data, axis, forward)
    space.execute(space.primitive(backward), {DST: y, DIFF_DST: dy, DIFF_SRC: dx})
    return dx, space.implementation(backward)


def _cell(space: Workspace, call: Call, x: Array, batch_first: bool = False, **t: Array) -> Ran:
    """Dimensions are always (time, batch, channels); strides say which comes first in memory."""
    lstm, order = call.activation == "lstm", _GATES[call.activation]
    w_ih, w_hh, b_ih, b_hh = (
        reordered(t[name], ORDERS["torch"][not lstm], order) for name in call.inputs[1:5]
    )
    hidden, y = w_hh.shape[1], poisoned((*x.shape[:2], w_hh.shape[1]), x.dtype)
    source, sequence = (array.swapaxes(0, int(batch_first)) for array in (x, y))
    weights = {
        index: aligned_copy(array.T.reshape(1, 1, -1, len(order), hidden))
        for index, array in ((WEIGHTS, w_ih), (_WEIGHTS_ITER, w_hh))
    }
    fed, recurrent = (FORMATS[call.dtype].unpack(b).reshape(-1, hidden) for b in (b_ih, b_hh))
    # lbr_gru has a fourth bias, the one that the reset gate multiplies.
    biases = fed + recurrent if lstm else np.vstack([(fed + recurrent)[:2], fed[2], recurrent[2]])
    bias = aligned_copy(biases.astype(np.float32)[None, None])
    before = [t[name][None, None] if name in t else None for name in call.inputs[5:]]
    after = [poisoned((1, 1, source.shape[1], hidden), x.dtype) for _ in before]

    def layout(array: Array | None) -> Any:
        return None if array is None else space.layout(dnnl.form_of(array), array is bias)

    descriptor = space.descriptor(
        "lstm_forward" if lstm else "lbr_gru_forward",
        _FORWARD_INFERENCE,
        _LEFT_TO_RIGHT,
        *map(layout, (source, *before)),
        *(space.any_layout(array.shape) for array in weights.values()),
        *(None, None) * lstm,  # no peepholes, and no projection
        *map(layout, (bias, sequence, *after)),
        c_uint(0),
    )
    arrays = {SRC: source, _BIAS: bias, DST: sequence}
    arrays |= {SRC + 1 + n: state for n, state in enumerate(before) if state is not None}
    arrays |= {DST + 1 + n: state for n, state in enumerate(after)}
    held = {index: space.reordered(array, descriptor, index) for index, array in weights.items()}
    space.execute(space.primitive(descriptor), arrays, held)
    return (y, *(state[0, 0] for state in after)), space.implementation(descriptor)
