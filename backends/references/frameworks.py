"""Guesses the framework of a kernel that failed on the tensors of each.

The guess only chooses which error to show. It never decides how a kernel is called.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

_FRAMEWORK_OF_PACKAGE = {"torch": "torch", "triton": "torch", "numpy": "numpy", "jax": "jax"}
_NOT_FOR_TORCH = "'Tensor' object has no attribute"


def meant_for(kernel: Any, reasons: Mapping[str, str]) -> list[str]:
    """Those of the frameworks that the kernel may be written in, and at least one.

    `reasons` has its error in each that was tried, the likeliest first. A kernel that names no
    framework is taken to be of the likeliest, unless it asks a tensor for what torch's lack.
    """
    named = {_FRAMEWORK_OF_PACKAGE.get(package) for package in _packages(kernel, seen=set())}
    if frameworks := [name for name in reasons if name in named]:
        return frameworks
    likeliest = next(iter(reasons))
    return list(reasons) if _NOT_FOR_TORCH in reasons[likeliest] else [likeliest]


def _packages(function: Any, seen: set[Any]) -> Iterator[str]:
    """The packages that a function names, by itself or through the functions of its module."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    for name in _names(function.__code__):
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType):
            yield value.__name__.partition(".")[0]
        elif isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            yield from _packages(value, seen)
        elif isinstance(value, FunctionType):
            yield str(value.__module__).partition(".")[0]
        else:  # The type of an autograd.Function is torch's, and that of a jitted kernel Triton's.
            yield type(value).__module__.partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    """The global names and attributes that some code uses, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
