"""PyTorch's activations of several numbers, on tensors of any device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

WRITTEN_OUT = {
    "masked_softmax": "masked_fill(-inf), softmax, masked_fill(0)",
    "swiglu": "a * silu(b)",
    "geglu": "a * gelu(b)",
}


def kernels(torch: Any) -> dict[str, Callable[..., Any]]:
    functional = torch.nn.functional

    def softmax(function: Any, x: Any, axis: int = -1, temperature: float = 1) -> Any:
        return function(x if temperature == 1 else x / temperature, axis)

    def masked_softmax(x: Any, lengths: Any, axis: int = -1, temperature: float = 1) -> Any:
        padding = torch.arange(x.shape[axis], device=x.device) >= lengths.unsqueeze(-1)
        padding = padding.movedim(-1, axis)
        y = softmax(torch.softmax, x.masked_fill(padding, -math.inf), axis, temperature)
        return y.masked_fill(padding, 0)

    def unit(gate: Any, x: Any, axis: int = -1) -> Any:
        a, b = x.chunk(2, axis)
        return a * gate(b)

    def cell(kind: Any, x: Any, batch_first: bool = False, **t: Any) -> tuple[Any, ...]:
        """Without an initial state, torch makes zeros on x's device and in its type."""
        sizes = t["w_ih"].shape[1], t["w_hh"].shape[1]
        layer = kind(*sizes, batch_first=batch_first, device=x.device, dtype=x.dtype).eval()
        state = [t[name][None] for name in ("h0", "c0") if name in t]
        with torch.no_grad():
            for name in ("ih", "hh"):
                getattr(layer, f"weight_{name}_l0").copy_(t[f"w_{name}"])
                getattr(layer, f"bias_{name}_l0").copy_(t[f"b_{name}"])
            y, final = layer(x, *([tuple(state)] if len(state) > 1 else state))
        return y, *(part[0] for part in (final if isinstance(final, tuple) else [final]))

    return {
        "softmax": partial(softmax, torch.softmax),
        "log_softmax": partial(softmax, torch.log_softmax),
        "masked_softmax": masked_softmax,
        "glu": lambda x, axis=-1: functional.glu(x, axis),
        "swiglu": partial(unit, functional.silu),
        "geglu": partial(unit, functional.gelu),
        "bce_with_logits": lambda x, target: functional.binary_cross_entropy_with_logits(
            x, target, reduction="none"
        ),
        "lstm": partial(cell, torch.nn.LSTM),
        "gru": partial(cell, torch.nn.GRU),
    }
