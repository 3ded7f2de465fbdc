"""What goes wrong in a recurrent cell: the order of its gates, its conventions, and TF32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, permutations, product
from typing import Any

import numpy as np

from parity.core.format import Floats
from parity.core.mistake import Mistake, Observation
from parity.core.op import Op
from parity.core.sample import Tensors

from .cell_formulas import WEIGHTS, gru_step, lstm_step, value
from .cell_weights import ORDERS, reordered

_FIRST_STEPS = 3  # on which a mistake is tried before the whole sequence


def mistakes(own: Op, seen: Observation) -> Iterator[Mistake]:
    if seen.direction == "forward":
        yield from _of_the_cell(own, seen)
    elif seen.params["batch_first"]:
        dy = seen.tensors["dy"]
        misread = dy.reshape(dy.shape[1], len(dy), -1).swapaxes(0, 1)
        words, cure = "it reads a batch-major dy as time-major", "transpose dy as x is transposed"
        yield Mistake("wrong_axis", words, cure, seen.formula(own, dy=misread))
    for name in own.signature.cotangents[1:] if seen.direction != "forward" else ():
        words, cure = f"it ignores {name}, the final state's gradient", f"start from {name}, not 0"
        outputs = seen.formula(own, **{name: 0 * seen.tensors[name]})
        yield Mistake("state_ignored", words, cure, outputs)


def _conventions(own: Op, tensors: Tensors) -> Iterator[tuple[Mistake, Any, Any]]:
    """Each with the cell, and the changes to its tensors, that give it."""
    yield Mistake("", "", "", {}), own, {}
    for name in WEIGHTS[2:]:
        mistake = Mistake("bias_dropped", f"one bias dropped: {name}", "add both biases", {})
        yield mistake, own, {name: 0 * tensors[name]}
    for dropped in dict.fromkeys(
        (tuple(own.signature.carried.values()), *zip(own.signature.carried.values()))
    ):
        words = f"the initial state {' and '.join(dropped)} is ignored"
        mistake = Mistake("state_ignored", words, "start from the state that is given", {})
        yield mistake, own, {name: 0 * tensors[name] for name in dropped if name in tensors}
    if own.name == "lstm":
        bias = tensors["b_ih"] + (np.arange(tensors["b_ih"].size) // tensors["w_hh"].shape[1] == 1)
        mistake = Mistake("forget_bias", "1 is added to the forget gate", "put it in the bias", {})
        yield mistake, own, {"b_ih": bias}
        return
    cure = "compute r * (W h + b): Keras's reset_after=True, ONNX's linear_before_reset=1"
    mistake = Mistake("reset_before_product", "reset applied before the product", cure, {})
    yield mistake, _variant(own, early=True), {}
    words = "the two biases are summed, so that the reset misses b_hh"
    summed = {"b_ih": tensors["b_ih"] + tensors["b_hh"], "b_hh": 0 * tensors["b_hh"]}
    yield Mistake("biases_summed", words, cure, {}), own, summed
    words, cure = "z and 1 - z are swapped", "use z * h + (1 - z) * candidate"
    yield Mistake("update_inverted", words, cure, {}), _variant(own, keep=-1), {}


def _variant(own: Op, **settings: Any) -> Op:
    return replace(own, value=partial(value, partial(gru_step, **settings), "h"))


def _of_the_cell(own: Op, seen: Observation) -> Iterator[Mistake]:
    """Each order of the gates with each convention, the simplest first."""
    tensors, time = seen.tensors, int(seen.params["batch_first"])
    first = np.arange(min(_FIRST_STEPS, tensors["x"].shape[time]))
    x, got = tensors["x"].take(first, time), seen.got["y"].take(first, time)
    error = np.abs(seen.formula(own, x=x)["y"] - got).max()
    if seen.fmt.bits == 32 and error < 0.1:
        yield from _in_tf32(own, seen)
    if not error > 1e-3:  # Every other mistake is gross.
        return
    true = ORDERS["torch"][own.name == "gru"]
    orders = list(map("".join, permutations(true)))
    count = len(list(_conventions(own, tensors)))
    for order, number in sorted(
        product(orders, range(count)), key=lambda o: o[0] != true and o[1] > 0
    ):
        read = {**tensors, **{name: reordered(tensors[name], order, true) for name in WEIGHTS}}
        mistake, cell, changes = next(islice(_conventions(own, read), number, None))
        changes = {**read, **changes}
        if np.abs(seen.formula(cell, **{**changes, "x": x})["y"] - got).max() < error / 8:
            mistake = mistake if order == true else _with_order(mistake, order, true)
            yield replace(mistake, outputs=seen.formula(cell, **changes))


def _in_tf32(own: Op, seen: Observation) -> Iterator[Mistake]:
    """Tensor cores cut or round both factors to 11 bits. A small product of h may not use them."""
    words = "its products round their factors to TF32's 11 bits, as cuDNN does by default"
    step, state = (lstm_step, "hc") if own.name == "lstm" else (gru_step, "h")
    for cut, whole in product((np.rint, np.trunc), (True, False)):

        def narrow(values: Floats, cut: Any = cut) -> Floats:
            fraction, exponent = np.frexp(values)
            return np.asarray(np.ldexp(cut(fraction * 2**11), exponent - 11))

        changes = {name: narrow(seen.tensors[name]) for name in ("x", "w_ih", "w_hh")[: 2 + whole]}
        cell = replace(own, value=partial(value, step, state, narrow=narrow)) if whole else own
        outputs = seen.formula(cell, **changes)
        cure = "turn TF32 off, as torch-cuda:tf32=false does"
        yield Mistake("narrow_precision", words, cure, outputs, rounding=True)


def _with_order(mistake: Mistake, order: str, true: str) -> Mistake:
    layouts = [name for name, orders in ORDERS.items() if order in orders]
    known = f" (as in {', '.join(layouts)})" if layouts else ""
    words = f"your gates are {' '.join(order)}{known}, and the weights' are {' '.join(true)}"
    cure = "reorder the blocks of the weights"
    if layouts:
        cure += f', as parity.convert_weights(weights, "torch", "{layouts[0]}") does'
    explanation = "; ".join(filter(None, (words, mistake.explanation)))
    return Mistake("gate_order", explanation, "; ".join(filter(None, (cure, mistake.cure))), {})
