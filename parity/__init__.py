"""Grades activation functions on real backends against certified true values.

Workers import this package in interpreters that have only numpy, so its names load on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import assert_accurate, audit, check, compare, record, sweep
    from .errors import UsageError
    from .gates import convert_weights
    from .questions.capturing import capture
    from .questions.kernels import open_kernel
    from .results import Results

__all__ = [
    "Results",
    "UsageError",
    "assert_accurate",
    "audit",
    "capture",
    "check",
    "compare",
    "convert_weights",
    "open_kernel",
    "record",
    "sweep",
]
_MODULES = {
    "Results": "results",
    "UsageError": "errors",
    "capture": "questions.capturing",
    "convert_weights": "gates",
    "open_kernel": "questions.kernels",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES.get(name, 'api')}", __name__), name)
