"""The options of a run, parsed once.

`Settings.parse` checks the kind of each value, and gives it one form. What must be looked up by
name (the contract, the dtypes, the directions) is a property, which is read on first use and then
kept. A mistake in one of those is thus reported with the backend whose settings hold it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from parity.core import registry
from parity.core.assumptions import Assumptions
from parity.core.contract import AMOUNTS, Contract
from parity.core.dtypes import INTEGER, ONLY_FOR_REFERENCES, find_float, find_format
from parity.core.format import FLOAT64, TF32, Format
from parity.core.limits import read_limits
from parity.core.op import DIRECTIONS
from parity.errors import UsageError, require_known

from .options import Options, as_list

_DEFAULT_TIMEOUT = 60.0  # seconds
_MAX_TIMEOUT = 1e6  # seconds
_MAX_JOBS = 1024

# The Python type that an option must have, and what an error message calls that type.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("direction", "frozen", "hold", "assume"), (str | list | tuple, "a string")),
    **dict.fromkeys(("fail_on", "contract", "arrays", "device"), (str, "a string")),
    **dict.fromkeys(("baseline", "save_baseline", "repro"), (str | os.PathLike, "a path")),
    **dict.fromkeys(AMOUNTS, (Real | str, "a number")),
    "kwargs": (Mapping, "a dict of keyword arguments"),
    "timeout": (Real, "a number"),
    "quick": (bool, "True or False"),
}


@dataclass(frozen=True, eq=False)
class Settings:
    """The options of a run, or of one kernel in it that has an entry in `[tool.parity]`.

    A field without a docstring is the option of the same name. None or () means "not given".
    """

    dtypes: tuple[object, ...]
    """As the user spelled them. `formats` is what they mean."""
    out_dtype: object
    asked_directions: tuple[str, ...]
    """As the user spelled them. `directions` is what they mean."""
    frozen: tuple[str, ...]
    inputs: Any
    kwargs: Mapping[str, Any]
    reference: Any
    holds: tuple[str, ...]
    """Each as `--hold` takes it."""
    contract_options: Mapping[str, Any]
    """The options that are fields of a Contract, as the user spelled them."""
    function_options: Mapping[str, str]
    """`arrays` and `device`, which say how to call a function that was passed from Python."""
    conditions: bool
    large: bool
    quick: bool | None
    baseline: Path | None
    save_baseline: Path | None
    strict: bool
    repro: Path | None
    timeout: float
    jobs: int | None
    progress: bool

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Settings:
        """Checks `options`, whose keys are those of `Options`. None stands for the default."""
        values = {name: value for name, value in options.items() if value is not None}
        values.setdefault("timeout", _DEFAULT_TIMEOUT)
        _require_valid(values)
        paths = {
            name: Path(values[name])
            for name in ("baseline", "save_baseline", "repro")
            if name in values
        }
        contract_names = [field.name for field in fields(Contract)]
        return cls(
            dtypes=tuple(as_list(values.get("dtype"))),
            out_dtype=values.get("out_dtype"),
            asked_directions=tuple(as_list(values.get("direction"))),
            frozen=tuple(as_list(values.get("frozen"))),
            inputs=values.get("inputs"),
            kwargs=values.get("kwargs", {}),
            reference=values.get("reference"),
            holds=tuple(map(str, as_list(values.get("hold")))),
            contract_options={name: values[name] for name in contract_names if name in values},
            function_options={key: values[key] for key in ("arrays", "device") if key in values},
            conditions=values.get("conditions", True),
            large=values.get("large", False),
            quick=values.get("quick"),
            baseline=paths.get("baseline"),
            save_baseline=paths.get("save_baseline"),
            strict=values.get("strict", False),
            repro=paths.get("repro"),
            timeout=values["timeout"],
            jobs=values.get("jobs"),
            progress=values.get("progress", False),
        )

    @property
    def has_reference(self) -> bool:
        return self.reference is not None

    @cached_property
    def contract(self) -> Contract:
        terms = dict(self.contract_options)
        for name in AMOUNTS:
            if name in terms:
                terms[name] = _read_amount(name, terms[name])
        if "range" in terms:
            terms["range"] = read_limits(terms["range"])
        if "as_good_as" in terms:
            terms["as_good_as"] = _step_format_name(terms["as_good_as"])
        if assumptions := as_list(terms.pop("assume", None)):
            terms["assume"] = Assumptions.read(assumptions)
        if "contract" in terms:
            terms["contract"] = terms["contract"].strip().lower()
            require_known("contract", [terms["contract"]], registry.entry_points("contracts"))
        return Contract(**terms)

    @cached_property
    def formats(self) -> list[Format]:
        """The input formats that were asked for, each once."""
        if INTEGER.name in (*self.dtypes, self.out_dtype):
            raise UsageError("an integer type needs its width and scale, as in int8:scale=1/16")
        for name in filter(None, (*self.dtypes, self.out_dtype)):
            if (fmt := find_format(name)) in ONLY_FOR_REFERENCES:
                raise UsageError(f"{fmt.name} is graded only in the example of a reference")
        return list(dict.fromkeys(map(find_format, self.dtypes)))

    @cached_property
    def out_format(self) -> Format | None:
        return None if self.out_dtype is None else find_format(self.out_dtype)

    @cached_property
    def directions(self) -> list[str]:
        """The directions that were asked for, each once; empty if they are the default ones.

        `both` stands for the default, so that a command line can override a table's direction.
        """
        asked = list(dict.fromkeys(map(str, self.asked_directions)))
        known = [name for op in registry.activations().values() for name in op.directions]
        require_known("direction", [name for name in asked if name != "both"], dict.fromkeys(known))
        is_default = asked == ["both"] or set(asked) == set(DIRECTIONS)
        return [] if is_default else asked


def _require_valid(values: Mapping[str, Any]) -> None:
    """Refuses an unknown option, a value of the wrong type, and options that do not go together."""
    require_known("option", values, Options.__annotations__)
    for name, value in values.items():
        python_type, description = _TYPES.get(name, (object, ""))
        if not isinstance(value, python_type):
            raise UsageError(f"{name} must be {description}, not {value!r}")
    if not 0 < values["timeout"] <= _MAX_TIMEOUT:
        raise UsageError(f"the timeout is in seconds, above 0 and up to {_MAX_TIMEOUT:.0f}")
    jobs = values.get("jobs", 1)
    if not isinstance(jobs, int) or not 1 <= jobs <= _MAX_JOBS:
        raise UsageError(f"jobs is a number of cores from 1 to {_MAX_JOBS}, not {jobs!r}")
    if "hold" in values and "reference" not in values:
        raise UsageError("hold names an input of a reference, so it needs one")
    if "kwargs" in values and "reference" not in values:
        raise UsageError("kwargs go to a reference and to its kernel, so they need one")
    if values.get("large") and not values.get("conditions", True):
        raise UsageError("large is one of the conditions, so it needs them on")


def _read_amount(option: str, amount: float | str) -> float:
    """The value of a number, or of a text such as `1/256` or `1_000`."""
    try:
        if isinstance(amount, str):
            return float(FLOAT64.read(amount.replace("_", "")))
        return float(amount)
    except (UsageError, OverflowError) as error:
        raise UsageError(f"{option}: {error}") from None


def _step_format_name(dtype: object) -> str:
    """The format that `as_good_as` names: a float type, or TF32, which no tensor is stored in."""
    if isinstance(dtype, str) and dtype.strip().lower() in (TF32.name, "tensorfloat32"):
        return TF32.name
    return find_float(dtype, "as_good_as").name
