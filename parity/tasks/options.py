"""The options that every command takes, as a user gives them. `Settings` is what they become."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keyword arguments of the Python API: the command line's options."""

    dtype: object
    out_dtype: object
    direction: str | Sequence[str] | None
    frozen: str | Sequence[str] | None
    inputs: Any
    kwargs: Mapping[str, Any] | None
    reference: Any
    hold: str | Sequence[str] | None
    fail_on: str
    baseline: PathLike | None
    save_baseline: PathLike | None
    ulps: float | str | None
    rtol: float | str | None
    atol: float | str | None
    max_ulp: float | str | None
    ignore_below: float | str | None
    as_good_as: object
    assume: str | Sequence[str] | None
    contract: str | None
    range: str | Sequence[float | str] | None
    timeout: float
    strict: bool
    conditions: bool
    quick: bool | None
    large: bool
    jobs: int | None
    repro: PathLike | None
    arrays: str | None
    device: str | None
    progress: bool


def as_list(value: object) -> list[Any]:
    """None, one thing or several, as a list. A string is one thing."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
