"""Softmaxes and cells as users write them, each with switches for the usual mistakes."""

import numpy as np


def in_order(terms, order):
    """The sum along the last axis, in the terms' own type."""
    if order == "pairwise":
        return terms.sum(-1, keepdims=True)
    if order == "lanes":
        pad = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % 8)]
        shape = *terms.shape[:-1], -(-terms.shape[-1] // 8), 8
        terms = np.cumsum(np.pad(terms, pad).reshape(shape), -2)[..., -1, :]
    arranged = {
        "backwards": lambda: terms[..., ::-1],
        "ascending": lambda: np.sort(terms),
        "descending": lambda: np.sort(terms)[..., ::-1],
    }.get(order, lambda: terms)()
    return np.cumsum(arranged, -1)[..., -1:]


def widened(x):
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)


def softmax_of(order="pairwise", *, logs=False, subtract=True, total_type=None):
    def softmax(x, axis=-1, temperature=1):
        z = widened(x).swapaxes(axis, -1)
        z = (z - z.max(-1, keepdims=True) if subtract else z) / temperature
        e = np.exp(z)
        total = in_order(e.astype(total_type or e.dtype), order).astype(e.dtype)
        return (z - np.log(total) if logs else e / total).swapaxes(axis, -1).astype(x.dtype)

    def gradient(x, y, dy, axis=-1, temperature=1):
        y, dy = (widened(array).swapaxes(axis, -1) for array in (y, dy))
        dx = dy - np.exp(y) * in_order(dy, order) if logs else y * (dy - in_order(y * dy, order))
        return (dx / temperature).swapaxes(axis, -1).astype(x.dtype)

    return softmax, gradient


def sigmoid(x):
    return (np.tanh(x / 2) + 1) / 2


def product(x, weights, order):
    return in_order(x[:, None, :] * weights, order)[..., 0]


def cell_of(gates, order="pairwise", *, nudged="", mistake=""):
    """`gates` is the order in which it reads the weights. One may be `nudged` by 1e-4."""

    def cell(x, w_ih, w_hh, b_ih, b_hh, h0=None, c0=None, batch_first=False):
        dtype, steps = x.dtype, widened(x).swapaxes(0, int(batch_first))
        w_ih, w_hh, b_ih, b_hh = map(widened, (w_ih, w_hh, b_ih, b_hh * (mistake != "one bias")))
        zeros = np.zeros((steps.shape[1], w_hh.shape[1]), steps.dtype)
        h, c = (zeros if s is None or mistake == "no state" else widened(s) for s in (h0, c0))

        def parts(vector, weights, bias):
            whole = product(vector, weights, order) + bias
            return dict(zip(gates, np.split(whole, len(gates), -1), strict=True))

        def gate(name, value):
            value = np.tanh(value) if name in "ch" else sigmoid(value)
            return value * (1 + 1e-4) if name == nudged else value

        outputs = []
        for now in steps:
            fed, back = parts(now, w_ih, b_ih), parts(h, w_hh, b_hh)
            g = {name: gate(name, fed[name] + back[name]) for name in gates}
            if len(gates) == 4:
                c = g["f"] * c + g["i"] * g["c"]
                h = g["o"] * np.tanh(c)
            else:
                early = mistake == "reset first"
                rest = parts(g["r"] * h, w_hh, b_hh)["h"] if early else g["r"] * back["h"]
                h = g["z"] * h + (1 - g["z"]) * gate("h", fed["h"] + rest)
            outputs.append(h)
        results = np.stack(outputs, int(batch_first)), h, c
        return tuple(array.astype(dtype) for array in results[: len(gates) - 1])

    return cell
