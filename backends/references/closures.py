"""Finds what a function closes over: the modules and parameters that are its weights, and sizes.

A test often has `lambda x: norm(x)` where it could have `norm`. The names that the function's code
reads are followed, so a module counts whether it is a global, a local of the test or an attribute
of `self`. A reproducer holds this text too.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

_READS_A_NAME = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_READS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def state_of(module: Any) -> dict[str, Any]:
    """A torch module's parameters and buffers."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def module_of(function: Any) -> Any:
    """The function itself if it is a torch module, and else one that holds what it closes over."""
    import torch

    if isinstance(function, torch.nn.Module):
        return function
    if isinstance(getattr(function, "__self__", None), torch.nn.Module):
        return function.__self__
    holder = torch.nn.Module()
    for name, value in _closed_over(function, (torch.nn.Module, torch.nn.Parameter), set()):
        is_another = getattr(holder, name, value) is not value
        setattr(holder, f"{name}_{len(state_of(holder))}" if is_another else name, value)
    return holder


def integers_read_by(function: Any) -> dict[str, int]:
    """The integers that a function or a module's `forward` reads, and that are no arguments."""
    read = _closed_over(getattr(function, "forward", function), (int,), set())
    return {name: value for name, value in read if type(value) is int}


def _closed_over(
    function: Any, kinds: tuple[type, ...], seen: set[int]
) -> Iterator[tuple[str, Any]]:
    """Each value of those kinds that the function or its helpers read, with a name for it."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, partial):
        bound = {f"argument{at}": value for at, value in enumerate(function.args)}
        bound.update(function.keywords)
        yield from ((name, value) for name, value in bound.items() if isinstance(value, kinds))
        yield from _closed_over(function.func, kinds, seen)
        return
    owner = getattr(function, "__self__", None)
    if not inspect.isroutine(function):
        owner, function = function, type(function).__call__
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return
    local = _bound_names(function, owner)
    for first, *attributes in _dotted_names(function.__code__):
        start = local.get(first, function.__globals__.get(first))
        name, value = _followed(first, start, attributes, kinds)
        if isinstance(value, kinds):
            yield name, value
        elif isinstance(value, partial) or inspect.isfunction(value):
            is_of_its_file = getattr(value, "__globals__", None) is function.__globals__
            if is_of_its_file or first in local or isinstance(value, partial):
                yield from _closed_over(value, kinds, seen)


def _bound_names(function: Any, owner: Any) -> Mapping[str, Any]:
    """What its local names hold before it is called. A parameter without a default holds None."""
    code = function.__code__
    names: dict[str, Any] = dict.fromkeys(code.co_varnames)
    positional = code.co_varnames[: code.co_argcount]
    names.update(zip(reversed(positional), reversed(function.__defaults__ or ())))
    names.update(function.__kwdefaults__ or {})
    if owner is not None and positional:
        names[positional[0]] = owner
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # It has no value yet.
            names[name] = cell.cell_contents
    return names


def _dotted_names(code: CodeType) -> Iterator[list[str]]:
    """Each name that the code reads, with the attributes that it then takes in a row."""
    dotted: list[str] = []
    for instruction in dis.get_instructions(code):
        if dotted and instruction.opname in _READS_AN_ATTRIBUTE:
            dotted.append(instruction.argval)
            continue
        if dotted:
            yield dotted
        dotted = []
        if instruction.opname.startswith(_READS_A_NAME):
            # From Python 3.13 on, one instruction may read two names.
            names = instruction.argval
            *earlier, last = names if isinstance(names, tuple) else (names,)
            yield from ([name] for name in earlier)
            dotted = [last]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _dotted_names(constant)


def _followed(
    name: str, value: Any, attributes: list[str], kinds: tuple[type, ...]
) -> tuple[str, Any]:
    """Where a dotted name leads, and its last part. It stops at a module rather than at that
    module's weight, and runs no property on the way."""
    for attribute in attributes:
        held = getattr(value, "__dict__", {})
        if isinstance(value, kinds):
            held = held.get("_modules", {})
        if attribute not in held:
            break
        name, value = attribute, held[attribute]
    return name, value
