"""What a user asked for, checked and understood before any backend starts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import baseline, files, registry
from .activation import DIRECTIONS
from .errors import UsageError, unknown
from .floats import float_type
from .grading.grades import Tolerance
from .grading.rule import Rule
from .inputs import read_inputs
from .results import GRADES, Results
from .running.spec import BackendLike, read_spec
from .session import Session

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6

PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keyword arguments of `check`, `compare` and `assert_accurate`: the CLI's options."""

    dtype: object
    direction: str | None
    inputs: PathLike | ArrayLike | None
    fail_on: str
    baseline: PathLike | None
    save_baseline: PathLike | None
    ulps: float | None
    rtol: float | None
    atol: float | None
    timeout: float


class Plan:
    """The backends, and a Rule for each cell that they are to be graded on."""

    def __init__(
        self,
        backends: Sequence[BackendLike],
        activations: str | Sequence[str] | None,
        **options: Unpack[Options],
    ) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            raise unknown("option", name, Options.__annotations__)
        self.specs = [read_spec(backend) for backend in backends]
        if not self.specs:
            raise UsageError("name at least one backend")
        names = _listed(activations)
        for spec in self.specs:
            if not names and not spec.backend.catalogued:
                raise UsageError(f"say which activation {spec.text} computes, as in -a gelu")

        self._tolerance = Tolerance(options.get("ulps"), options.get("rtol"), options.get("atol"))
        direction = options.get("direction")
        cases = dict.fromkeys(map(registry.find_case, names or registry.activations()))
        self._types = dict.fromkeys(map(float_type, _listed(options.get("dtype")) or ["float32"]))
        self.rules = [
            Rule(case, ftype, one, self._tolerance)
            for case in cases
            for ftype in self._types
            for one in ([_choice("direction", direction, DIRECTIONS)] if direction else DIRECTIONS)
        ]
        self._fail_on = _choice("grade to fail on", options.get("fail_on", GRADES[1]), GRADES[1:])
        self._timeout = options.get("timeout", DEFAULT_TIMEOUT)
        if not 0 < self._timeout <= _LONGEST_TIMEOUT:
            raise UsageError(f"the timeout is in seconds, above 0 and up to {_LONGEST_TIMEOUT:.0f}")

        inputs = options.get("inputs")
        self._inputs = None if inputs is None else read_inputs(inputs)
        self._baseline_path = _path(options.get("baseline"))
        self._save_path = _path(options.get("save_baseline"))
        self._baseline = baseline.read(self._baseline_path) if self._baseline_path else None
        self._baselines = [self._baseline] if self._baseline else []
        if self._save_path:
            files.require_writable(self._save_path)
            self._baselines.append(self._to_update())

    def session(self) -> Session:
        return Session(self.specs, self._timeout, self._baseline)

    def inputs(self, rule: Rule) -> NDArray[Any]:
        """The user's inputs; or the golden ones, and the baseline's witnesses for this cell."""
        if self._inputs:
            return self._inputs.in_type(rule.ftype)
        golden: NDArray[Any] = registry.load("inputs", "golden")(rule.case, rule.ftype)
        witnesses = [
            entry.witness
            for known in self._baselines
            for spec in self.specs
            for entry in known.entries.get((spec.label, rule.cell), ())
            if np.isfinite(entry.witness)
        ]
        if not witnesses:
            return golden
        missing = np.unique(witnesses)
        missing = missing[~np.isin(missing, rule.ftype.unpack(golden))]
        return np.concatenate([golden, rule.ftype.pack(missing)])

    def conclude(self, command: str, **found: Any) -> Results:
        """The Results of carrying out this plan. Saves the baseline, if that was asked for."""
        remarks = [self._inputs.rounding_remark(t) for t in self._types if self._inputs]
        remarks += found.pop("remarks", ())
        if self._save_path and any(result.graded for result in found["results"]):
            new = baseline.updated(self._to_update(), found["results"], complete=not self._inputs)
            baseline.write(self._save_path, new)
            remarks.append(f"saved the baseline {self._save_path}")
        own = {name: value for name, value in vars(self._tolerance).items() if value is not None}
        return Results(
            command,
            **{name: tuple(items) for name, items in found.items()},
            fail_on=self._fail_on,
            baseline=str(self._baseline_path) if self._baseline_path else None,
            rule=tuple(f"--{name}={value!r}" for name, value in own.items()),
            remarks=tuple(filter(None, remarks)),
        )

    def _to_update(self) -> baseline.Baseline:
        if self._save_path and self._save_path.is_file():
            return baseline.read(self._save_path)
        return self._baseline or baseline.Baseline()


def _listed(given: object) -> list[Any]:
    """One thing, or several, as a list."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _choice(kind: str, given: str, known: Sequence[str]) -> str:
    if given not in known:
        raise unknown(kind, given, known)
    return given


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)
