"""Runs a reference that is written for a GPU without one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from .autocast import autocast_arguments
from .scaled import stand_in_for


class OnTheCpu(TorchFunctionMode):
    """Runs a reference that names a GPU, or holds constants that lie there, on the CPU. It is cast
    as CUDA's autocast would cast it."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.cuda.is_initialized() or "device" in kwargs or function is Tensor.to:  # type: ignore[no-untyped-call]
            args, kwargs = tree_map(_moved_to_the_cpu, (args, kwargs))
        args, kwargs = autocast_arguments(function, args, kwargs)
        if function is Tensor.cuda:
            return args[0]
        return self._call(stand_in_for(function), args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _moved_to_the_cpu(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_cpu:
        with _disable_current_modes():
            return value.cpu()
    is_gpu = isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_gpu else value
