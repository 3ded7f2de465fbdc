"""Stands for `view(dtype)` on a tape.

The truth holds floats in float64, so two types cannot share their memory there. Such a view is
therefore a copy, a twin, and a write to either of the two is followed by a write to the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import operators
from .bits import storage_of

aten: Any = torch.ops.aten


class Twins:
    """`record(op, args, kwargs, function)` runs one step, and puts it on the tape."""

    def __init__(self, record: Callable[..., Tensor]) -> None:
        self._record = record
        self._pairs: dict[int, list[tuple[Tensor, Tensor]]] = {}
        """For a storage, each tensor in it that has a twin, with that twin."""

    def view(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == source.dtype:
            return self._record(aten.alias.default, [source], {})
        twin = self.copy(source, dtype)
        self._pairs.setdefault(storage_of(source), []).append((source, twin))
        self._pairs.setdefault(storage_of(twin), []).append((twin, source))
        return twin

    def copy(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """It keeps the strides that a view would have, as torch's `view_copy` does not."""
        args = [source, dtype]
        return self._record(operators.REINTERPRET, args, {}, lambda x, to: x.view(to).clone())

    def pass_on(self, written: Tensor, origin: Tensor | None = None) -> None:
        """Hands a write on to each twin, but the `origin` that it came from."""
        for tensor, twin in self._pairs.get(storage_of(written), ()):
            if twin is not origin:
                self._record(aten.copy_.default, [twin, self.copy(tensor, twin.dtype)], {})
                self.pass_on(twin, origin=tensor)
