"""lstm and gru: one layer in one direction, with torch's weights, gate order and conventions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, permutations, product
from typing import Any

import numpy as np

from parity.activation import Params
from parity.core.format import Floats, Format
from parity.core.problem import Attempt, Guess, Problem, TensorActivation, TensorMath, Tensors, Term
from parity.core.rnn_weights import ORDERS, reordered

from .parts import SIGMOID, TANH, bell, even

_WEIGHTS = ("w_ih", "w_hh", "b_ih", "b_hh")
_FIRST_STEPS = 3  # on which a mistake is tried before the whole sequence

State = tuple[Term, ...]


class _Cell:
    """One step's parts, for a sequence."""

    def __init__(self, m: TensorMath, t: Any) -> None:
        self.m, self.size = m, t.w_hh.shape[1]
        self.w_ih, self.w_hh, self.b_ih, self.b_hh = (m.given(getattr(t, n)) for n in _WEIGHTS)

    def blocks(self, x: Term, weights: Term, bias: Term) -> list[Term]:
        whole = self.m.stored(self.m.dot(x, weights) + bias)
        return [whole[:, at : at + self.size] for at in range(0, whole.shape[1], self.size)]

    def gate(self, x: Term, activation: Any = SIGMOID) -> Term:
        # Kernels get these from rational fits and from 1 - z, so their error is absolute.
        return self.m.stored(self.m.apply(activation, self.m.stored(x)), scale=1)


def _lstm_step(cell: _Cell, fed: list[Term], h: Term, c: Term) -> State:
    i, f, g, o = (a + b for a, b in zip(fed, cell.blocks(h, cell.w_hh, cell.b_hh), strict=True))
    c = cell.m.stored(cell.gate(f) * c + cell.gate(i) * cell.gate(g, TANH))
    return cell.m.stored(cell.gate(o) * cell.gate(c, TANH)), c


def _gru_step(cell: _Cell, fed: list[Term], h: Term, early: bool = False, keep: int = 1) -> State:
    """The defaults are the definition; the others are mistakes."""
    r, z, n = cell.blocks(h, cell.w_hh, cell.b_hh)
    reset, z = cell.gate(fed[0] + r), cell.gate(fed[1] + z)
    n = cell.blocks(reset * h, cell.w_hh, cell.b_hh)[2] if early else reset * n
    shares = (z, 1 - z)[::keep]
    return (cell.m.stored(shares[0] * h + shares[1] * cell.gate(fed[2] + n, TANH)),)


def _recurrence(step: Callable[..., State], names: str, m: TensorMath, t: Any, p: Params) -> Any:
    cell, x = _Cell(m, t), t.x.swapaxes(0, 1) if p.batch_first else t.x
    zeros = np.zeros((x.shape[1], cell.size))
    state, outputs = tuple(m.given(getattr(t, f"{name}0", zeros)) for name in names), []
    for now in x:
        state = step(cell, cell.blocks(m.given(now), cell.w_ih, cell.b_ih), *state)
        outputs.append(state[0][None])
    y = m.join(outputs, 0)
    return {"y": y.swapaxes(0, 1) if p.batch_first else y, **dict(zip(names, state, strict=True))}


def _steps(tensors: Tensors, p: Params, output: str) -> Floats:
    steps = np.arange(1.0, tensors["x"].shape[p.batch_first] + 1)
    if output != "y":
        return steps[-1:]
    return steps[:, None] if p.batch_first else steps[:, None, None]


def _golden(gates: int, names: str, fmt: Format) -> Iterator[Problem]:
    def tensors(seed: str, steps: int, batch: int = 3, hidden: int = 5) -> dict[str, Floats]:
        rows, width = gates * hidden, 4
        # Within the usual 1 / sqrt(hidden): with larger weights, sound kernels drift apart.
        shapes = {"w_ih": (rows, width), "w_hh": (rows, hidden), "b_ih": (rows,), "b_hh": (rows,)}
        made = {k: even(seed + k, *shape) / hidden**0.5 for k, shape in shapes.items()}
        made |= {f"{name}0": even(seed + name, batch, hidden) for name in names}
        return {"x": bell(seed, steps, batch, width), **made}

    yield Problem("short", "4 steps, with biases and an initial state", tensors("short", 4))
    yield Problem("one-step", "1 step of a batch of 1", tensors("one", 1, 1))
    yield Problem("wide", "6 steps of 37 hidden units", tensors("wide", 6, 2, 37))
    yield Problem("long", "256 steps", tensors("long", 256, 1))
    slow = tensors("slow", 128, 1)
    slow["w_hh"] /= 16
    slow["b_ih"][5:10] += 4  # the second block keeps the state in either cell
    yield Problem("memory", "128 steps, with gates that keep 98% of the state", slow)
    for size in (12, 100):
        shut = tensors("shut", 8)
        shut["b_ih"] = size * np.sign(shut["b_ih"]) * (np.arange(gates * 5) % 3 > 0)
        yield Problem(f"saturated-{size}", f"8 steps, with biases of {size} and -{size}", shut)
    if "c" in names:
        full = tensors("full", 4)
        yield Problem(
            "large-state",
            "4 steps from a cell state of up to 300",
            {**full, "c0": 300 * full["c0"]},
        )
    fresh = {k: v for k, v in tensors("fresh", 4).items() if not k.endswith("0")}
    yield Problem("default-state", "4 steps, with no initial state given", fresh)
    turned = tensors("turned", 6, 4)
    turned["x"] = turned["x"].swapaxes(0, 1).copy()
    yield Problem("batch-major", "6 steps, with the batch first", turned, {"batch_first": True})
    yield Problem("carried", "12 steps in two calls of 5 and 7", tensors("carried", 12), split=5)


def _conventions(own: TensorActivation, tensors: Tensors) -> Iterator[tuple[Guess, Any, Any]]:
    """Each with the cell, and the changes to its tensors, that give it."""
    yield Guess("", "", "", {}), own, {}
    for name in _WEIGHTS[2:]:
        guess = Guess("bias_dropped", f"one bias dropped: {name}", "add both biases", {})
        yield guess, own, {name: 0 * tensors[name]}
    for dropped in dict.fromkeys((tuple(own.carried.values()), *zip(own.carried.values()))):
        words = f"the initial state {' and '.join(dropped)} is ignored"
        guess = Guess("state_ignored", words, "start from the state that is given", {})
        yield guess, own, {name: 0 * tensors[name] for name in dropped if name in tensors}
    if own is LSTM:
        bias = tensors["b_ih"] + (np.arange(tensors["b_ih"].size) // tensors["w_hh"].shape[1] == 1)
        guess = Guess("forget_bias", "1 is added to the forget gate", "put it in the bias", {})
        yield guess, own, {"b_ih": bias}
        return
    cure = "compute r * (W h + b): Keras's reset_after=True, ONNX's linear_before_reset=1"
    guess = Guess("reset_before_product", "reset applied before the product", cure, {})
    yield guess, _variant(early=True), {}
    words = "the two biases are summed, so that the reset misses b_hh"
    summed = {"b_ih": tensors["b_ih"] + tensors["b_hh"], "b_hh": 0 * tensors["b_hh"]}
    yield Guess("biases_summed", words, cure, {}), own, summed
    words, cure = "z and 1 - z are swapped", "use z * h + (1 - z) * candidate"
    yield Guess("update_inverted", words, cure, {}), _variant(keep=-1), {}


def _variant(**settings: Any) -> TensorActivation:
    return replace(GRU, value=partial(_recurrence, partial(_gru_step, **settings), "h"))


def _mistakes(own: TensorActivation, attempt: Attempt) -> Iterator[Guess]:
    """Each order of the gates with each convention, the simplest first."""
    tensors, time = attempt.tensors, int(attempt.attributes["batch_first"])
    first = np.arange(min(_FIRST_STEPS, tensors["x"].shape[time]))
    x, got = tensors["x"].take(first, time), attempt.got["y"].take(first, time)
    error = np.abs(attempt.formula(own, x=x)["y"] - got).max()
    if not error > 1e-3:  # Every mistake here is gross.
        return
    true = ORDERS["torch"][own is GRU]
    orders = list(map("".join, permutations(true)))
    count = len(list(_conventions(own, tensors)))
    for order, number in sorted(
        product(orders, range(count)), key=lambda o: o[0] != true and o[1] > 0
    ):
        read = {**tensors, **{name: reordered(tensors[name], order, true) for name in _WEIGHTS}}
        guess, cell, changes = next(islice(_conventions(own, read), number, None))
        changes = {**read, **changes}
        if np.abs(attempt.formula(cell, **{**changes, "x": x})["y"] - got).max() < error / 8:
            guess = guess if order == true else _with_order(guess, order, true)
            yield replace(guess, outputs=attempt.formula(cell, **changes))


def _with_order(guess: Guess, order: str, true: str) -> Guess:
    layouts = [name for name, orders in ORDERS.items() if order in orders]
    words = f"your gates are {' '.join(order)}" + f" (as in {', '.join(layouts)})" * bool(layouts)
    words += f", and the weights' are {' '.join(true)}"
    cure = "reorder the blocks of the weights"
    if layouts:
        cure += f', as parity.convert_weights(weights, "torch", "{layouts[0]}") does'
    explanation = "; ".join(filter(None, (words, guess.explanation)))
    return Guess("gate_order", explanation, "; ".join(filter(None, (cure, guess.cure))), {})


def _cell(name: str, step: Callable[..., State], gates: int, state: str) -> TensorActivation:
    def shapes(t: Tensors, p: Params) -> dict[str, tuple[int, ...]]:
        (*leading, _), hidden = t["x"].shape, t["w_hh"].shape[1]
        return {
            "y": (*leading, hidden),
            **dict.fromkeys(state, (leading[not p.batch_first], hidden)),
        }

    def no_gradient(m: TensorMath, t: Any, p: Params) -> Any:
        raise NotImplementedError

    cell = TensorActivation(
        name,
        value=partial(_recurrence, step, state),
        gradient=no_gradient,
        directions=("forward",),
        inputs=("x", *_WEIGHTS, *(f"{letter}0" for letter in state)),
        attributes={"batch_first": False},
        shapes=shapes,
        position=_steps,
        variable="step",
        golden=partial(_golden, gates, state),
        carried={letter: f"{letter}0" for letter in state},
        mistakes=lambda attempt: _mistakes(cell, attempt),
    )
    return cell


LSTM, GRU = _cell("lstm", _lstm_step, 4, "hc"), _cell("gru", _gru_step, 3, "h")
ACTIVATIONS = (LSTM, GRU)
