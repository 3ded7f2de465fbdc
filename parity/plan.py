"""What a user asked for, checked and understood before any backend starts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import baseline, files, registry
from .activation import DIRECTIONS
from .errors import UsageError, unknown
from .examination import Examination, Paper
from .floats import float_type
from .grading.grades import Tolerance
from .grading.rule import Rule
from .inputs import read_inputs
from .judging import Judge
from .results import GRADES, Results
from .running.spec import BackendLike, Spec, read_spec, require_own_labels
from .session import Session

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6

PathLike = str | os.PathLike[str]
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("direction", "fail_on"), (str, "a string")),
    **dict.fromkeys(("baseline", "save_baseline", "repro"), (str | os.PathLike, "a path")),
    **dict.fromkeys(("ulps", "rtol", "atol", "timeout"), (Real, "a number")),
}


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
    strict: bool
    conditions: bool
    repro: PathLike | None


class Plan:
    """The backends, and a Rule for each cell that they are to be graded on."""

    def __init__(
        self,
        backends: Sequence[BackendLike | Spec],
        activations: str | Sequence[str] | None,
        optional: Sequence[str] = (),
        /,
        **options: Unpack[Options],
    ) -> None:
        options = _checked(options)
        self.specs = _told_apart([read_spec(backend) for backend in backends])
        if not self.specs:
            raise UsageError("name at least one backend")
        names = _listed(activations)
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"an activation is a name such as 'gelu', not {activations!r}")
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
        self.timeout = options.get("timeout", DEFAULT_TIMEOUT)
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise UsageError(f"the timeout is in seconds, above 0 and up to {_LONGEST_TIMEOUT:.0f}")

        inputs = options.get("inputs")
        self._inputs = None if inputs is None else read_inputs(inputs)
        self._baseline_path = _path(options.get("baseline"))
        self._save_path = _path(options.get("save_baseline"))
        self._baseline = None
        if path := self._baseline_path:
            about_to_be_made = self._save_path and self._save_path.resolve() == path.resolve()
            first = about_to_be_made and not path.exists()
            self._baseline = baseline.Baseline() if first else baseline.read(path)
        self.judge = Judge(self._baseline)
        self._baselines = [self._baseline] if self._baseline else []
        self._strict = options.get("strict", False)
        if self._strict and self._baseline is None:
            raise UsageError("strict fails on a baseline's stale entries, so it needs a baseline")
        self._optional = tuple(optional)
        self._conditions = options.get("conditions", True)
        self._repro = _path(options.get("repro"))
        if self._repro:
            files.require_folder(self._repro)
        if self._save_path:
            files.require_writable(self._save_path)
            require_own_labels(self.specs)
            self._baselines.append(self._to_update())
        for known in self._baselines:
            if known.graded and known.rule != self._tolerance.flags:
                saved, now = (
                    " ".join(f) or "the default" for f in (known.rule, self._tolerance.flags)
                )
                raise UsageError(
                    f"the baseline was graded with {saved} as its tolerance, not {now}"
                )

    def check(self, command: str = "check") -> Results:
        """Grade every backend on every cell."""
        with self.session() as session:
            results = [r for rule in self.rules for r in self.examination(session, rule).check()]
        return self.conclude(command, results=results)

    def session(self, specs: Sequence[Spec] = ()) -> Session:
        return Session(specs or self.specs, self.timeout)

    def examination(self, session: Session, rule: Rule) -> Examination:
        golden, witnesses = self._inputs is None, self.witnesses(rule)
        paper = Paper(rule, self.batches(rule), golden, witnesses, self._conditions)
        return Examination(paper, session.runners(rule), self.judge)

    def batches(self, rule: Rule) -> Iterable[NDArray[Any]]:
        return [self.inputs(rule)]

    def inputs(self, rule: Rule) -> NDArray[Any]:
        """The user's inputs; or the golden ones, and the baseline's witnesses for this cell."""
        if self._inputs:
            return self._inputs.in_type(rule.ftype)
        golden: NDArray[Any] = registry.load("inputs", "golden")(rule.case, rule.ftype)
        witnesses = self.witnesses(rule)
        if not witnesses.size:
            return golden
        missing = witnesses[~np.isin(witnesses, golden.view(witnesses.dtype))]
        return np.concatenate([golden, missing.view(golden.dtype)])

    def witnesses(self, rule: Rule) -> NDArray[Any]:
        """The bits of the baseline's witnesses for this cell."""
        witnesses = [
            entry.witness
            for known in self._baselines
            for spec in self.specs
            for entry in known.entries.get((spec.label, rule.cell), ())
        ]
        return np.unique(rule.ftype.pack(witnesses).view(rule.ftype.unsigned))

    def conclude(
        self, command: str, limits: tuple[str, str] | None = None, **found: Any
    ) -> Results:
        """The Results of carrying out this plan. Saves the baseline, if that was asked for."""
        remarks = [self._inputs.rounding_remark(t) for t in self._types if self._inputs]
        remarks += found.pop("remarks", ())
        if self._save_path and any(result.graded for result in found["results"]):
            old = replace(self._to_update(), rule=self._tolerance.flags)
            complete, swept = not (self._inputs or limits), command == "sweep"
            new = baseline.updated(old, found["results"], complete=complete, swept=swept)
            baseline.write(self._save_path, new)
            remarks.append(f"saved the baseline {self._save_path}")
            for label, cell in sorted(old.graded.keys() - new.graded.keys()):
                remarks.append(f"the baseline no longer expects {label} to have {cell}")
        parts: Any = {name: tuple(items) for name, items in found.items()}
        results = Results(
            command,
            **parts,
            fail_on=self._fail_on,
            baseline=_shown(self._baseline_path) if self._baseline_path else None,
            rule=self._tolerance.flags,
            remarks=tuple(filter(None, remarks)),
            golden=self._inputs is None and command != "sweep",
            limits=limits,
            strict=self._strict,
            optional=self._optional,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            conditions=self._conditions and command not in ("sweep", "eval"),
        )
        if self._repro:
            from .reproducers import write_reproducers

            remark = write_reproducers(self, results, self._repro)
            results = replace(results, remarks=(*results.remarks, remark))
        return results

    def _to_update(self) -> baseline.Baseline:
        if self._save_path and self._save_path.is_file():
            return baseline.read(self._save_path)
        return self._baseline or baseline.Baseline()


def _checked(options: Options) -> Options:
    """The options that were given a value, each of the right kind."""
    given: Any = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in Options.__annotations__:
            raise unknown("option", name, Options.__annotations__)
        kind, words = _KINDS.get(name, (object, ""))
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be {words}, not {value!r}")
    return cast(Options, given)


def _told_apart(specs: list[Spec]) -> list[Spec]:
    """Two functions may have one name, as all lambdas do."""
    for index, spec in enumerate(specs):
        if spec.functions and any(other.text == spec.text for other in specs[:index]):
            name = f"{spec.text} #{index + 1}"
            specs[index] = replace(spec, text=name, label=name)
    return specs


def _listed(given: object) -> list[Any]:
    """One thing, or several, as a list."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _choice(kind: str, given: str, known: Sequence[str]) -> str:
    if given not in known:
        raise unknown(kind, given, known)
    return given


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)
