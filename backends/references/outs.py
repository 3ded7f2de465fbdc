"""An operator that is called with `out=`, as its plain form and a write to each such tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor

_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")  # `out` stands for these.


@cache
def names_of_outs(op: Any) -> tuple[str, ...]:
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    return tuple(a.name for a in arguments if a.kwarg_only and a.alias_info and a.is_write)


@cache
def plain_form(op: Any) -> Any:
    """The overload that takes the same arguments but for `out`. None if there is none."""
    if not names_of_outs(op):
        return None
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    returning = (other for other in overloads if not other._schema.is_mutable)
    return next((other for other in returning if _signature(other) == _signature(op)), None)


def write_to_outs(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Does what the operator does, for one that has a `plain_form`."""
    plain, outs = plain_form(op), [kwargs[name] for name in names_of_outs(op)]
    options = {name: value for name, value in kwargs.items() if name not in names_of_outs(op)}
    takes_dtype = any(a.name == "dtype" and a.kwarg_only for a in plain._schema.arguments)
    if takes_dtype and options.get("dtype") is None and isinstance(outs[0], Tensor):
        options["dtype"] = outs[0].dtype
    results = plain(*args, **options)
    for out, result in zip(outs, results if len(outs) > 1 else [results]):
        _write(out, result)
    if not op._schema.returns:
        return None
    return tuple(outs) if len(outs) > 1 else outs[0]


def _write(out: Tensor | Sequence[Tensor], result: Any) -> None:
    if not isinstance(out, Tensor):
        for part, value in zip(out, result):
            _write(part, value)
        return
    if out.shape != result.shape:
        out.resize_(result.shape)
    out.copy_(result)


def _signature(op: Any) -> list[tuple[str, str]]:
    left_out = (*names_of_outs(op), *_TENSOR_OPTIONS)
    arguments = (a for a in op._schema.arguments if not (a.kwarg_only and a.name in left_out))
    return [(argument.name, str(argument.type)) for argument in arguments]
