"""The reference for lstm and gru. A step gives its state, and a function that goes back over it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.backend import Array

Step = Callable[..., tuple[tuple[Array, ...], Callable[..., tuple[Any, ...]]]]


def _gates(x: Array, count: int) -> list[Array]:
    """Their error need only be small beside 1."""
    return np.split(1 / (1 + np.exp(-x)), count, -1)


def lstm_step(fed: Array, recurrent: Array, h: Array, before: Array) -> Any:
    sums, size = fed + recurrent, h.shape[1]
    (i, f, _, o), g = _gates(sums, 4), np.tanh(sums[:, 2 * size : 3 * size])
    shown = np.tanh(c := f * before + i * g)

    def back(dh: Array, dc: Array) -> tuple[Any, ...]:
        dc = dc + dh * o * (1 - shown * shown)
        blocks = [dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g)]
        every = np.hstack([*blocks, dh * shown * o * (1 - o)])
        return every, every, 0, dc * f

    return (o * shown, c), back


def gru_step(fed: Array, recurrent: Array, h: Array) -> Any:
    last = 2 * h.shape[1]
    (r, z), kept = _gates(fed[:, :last] + recurrent[:, :last], 2), recurrent[:, last:]
    n = np.tanh(fed[:, last:] + r * kept)

    def back(dh: Array) -> tuple[Any, ...]:
        dn = dh * (1 - z) * (1 - n * n)
        gates = [dn * kept * r * (1 - r), dh * (h - n) * z * (1 - z)]
        return np.hstack([*gates, dn]), np.hstack([*gates, dn * r]), dh * z

    return (n + z * (h - n),), back


def pair(step: Step, names: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def run(x: Array, w_hh: Array, batch_first: bool = False, wrt: str = "", **t: Array) -> Any:
        time = int(batch_first)
        zeros = np.zeros((x.shape[1 - time], w_hh.shape[1]))
        states, backs = [tuple(t.get(f"{name}0", zeros) for name in names)], list[Any]()
        for now in np.moveaxis(x, time, 0):
            fed = now @ t["w_ih"].T + t["b_ih"]
            state, back = step(fed, states[-1][0] @ w_hh.T + t["b_hh"], *states[-1])
            states, backs = [*states, state], [*backs, back]
        if not wrt:
            return np.stack([state[0] for state in states[1:]], time), *states[-1]

        (dh, *rest), blocks = (t[f"d{name}"] for name in names), list[Array]()
        for back, dy in zip(backs[::-1], np.moveaxis(t["dy"], time, 0)[::-1]):  # noqa: B905
            of_x, of_h, direct, *rest = back(dh + dy, *rest)
            dh = of_h @ w_hh + direct
            blocks.insert(0, of_h if wrt.endswith("hh") else of_x)
        if wrt.endswith("0"):
            return (dh, *rest)[names.index(wrt[0])]
        if wrt.startswith("w"):
            sources = np.moveaxis(x, time, 0) if wrt == "w_ih" else [s[0] for s in states[:-1]]
            return np.einsum("tbg,tbi->gi", blocks, sources)
        return np.stack(blocks, time) @ t["w_ih"] if wrt == "x" else np.sum(blocks, (0, 1))

    return run, run
