"""What a user asked for, checked and understood before any backend starts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import baseline, files
from ..activation import DIRECTIONS
from ..errors import UsageError, unknown
from ..examining.judging import Judge
from ..examining.numbers import Examination, Paper
from ..examining.problems import ProblemExamination
from ..examining.session import Session
from ..examining.spec import BackendLike, Spec, read_spec, require_own_labels
from ..floats import float_type
from ..grading.grades import Tolerance
from ..grading.rule import Rule
from ..results import GRADES, Comparison, Result, Results
from ..running.runner import Runner
from ..stored.outputs import OutputsFile
from .asking import Asked
from .sources import Sources

DEFAULT_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6

PathLike = str | os.PathLike[str]
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("direction", "fail_on", "arrays", "device"), (str, "a string")),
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
    arrays: str | None
    device: str | None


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
        own: Any = {key: options.get(key) for key in ("arrays", "device") if key in options}
        self.specs = _told_apart([read_spec(backend) for backend in backends], own)
        if not self.specs:
            raise UsageError("name at least one backend")
        self._tolerance = Tolerance(options.get("ulps"), options.get("rtol"), options.get("atol"))
        types = list(dict.fromkeys(map(float_type, _listed(options.get("dtype")))))
        self.sources = Sources(self.specs, options.get("inputs"), types)
        names, direction = _listed(activations), options.get("direction")
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"an activation is a name such as 'gelu', not {activations!r}")
        if not names and self.sources.inputs and all(s.backend.catalogued for s in self.specs):
            names = [case.name for case in self.sources.inputs.captured]
        direction = direction and _choice("direction", direction, DIRECTIONS)
        asked = Asked(names, types, direction, self._tolerance, self.sources.inputs is not None)
        self._own: dict[str, dict[Rule, None]] = {}
        for spec in self.specs:
            self._own[spec.text] = dict.fromkeys(asked.rules(spec, self.sources.recorded))
            if isinstance(spec.store, OutputsFile):
                spec.store.bind(list(self._own[spec.text]))
        self.rules = list({rule: None for own in self._own.values() for rule in own})
        self._fail_on = _choice("grade to fail on", options.get("fail_on", GRADES[1]), GRADES[1:])
        self.timeout = options.get("timeout", DEFAULT_TIMEOUT)
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise UsageError(f"the timeout is in seconds, above 0 and up to {_LONGEST_TIMEOUT:.0f}")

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

    @property
    def shared_rules(self) -> list[Rule]:
        """The cells on which the backends are set side by side: the stores', if there are any."""
        stored = [self._own[spec.text] for spec in self.specs if spec.store]
        return [rule for rule in self.rules if not stored or any(rule in own for own in stored)]

    def serves(self, spec: Spec, rule: Rule) -> bool:
        return spec.serves(rule.case) and rule in self._own[spec.text]

    def check(self, command: str = "check") -> Results:
        """Grade every backend on every cell."""
        with self.session() as session:
            results = [result for rule in self.rules for result in self.results(session, rule)]
        return self.conclude(command, results=results)

    def session(self, specs: Sequence[Spec] = ()) -> Session:
        return Session(specs or self.specs, self.timeout)

    def results(self, session: Session, rule: Rule) -> list[Result]:
        """Live backends are graded together, and each store on its own inputs."""
        serving = [pair for pair in session.serving(rule) if self.serves(pair[0], rule)]
        live = [pair for pair in serving if not pair[0].store]
        found: dict[Runner, Result] = {}
        for group in filter(None, [live, *([pair] for pair in serving if pair[0].store)]):
            runners = (runner for _, runner in group)
            found |= dict(zip(runners, self.examination(group, rule).check(), strict=True))
        return [found[runner] for _, runner in serving]

    def comparison(self, session: Session, rule: Rule) -> Comparison:
        return self.examination(session.serving(rule), rule).compare()

    def batches(self, rule: Rule, specs: Sequence[Spec]) -> Iterator[NDArray[Any]]:
        return self.sources.batches(rule, specs, self.witnesses(rule))

    def examination(
        self, group: Sequence[tuple[Spec, Runner]], rule: Rule
    ) -> Examination | ProblemExamination:
        specs, runners = [spec for spec, _ in group], [runner for _, runner in group]
        if not rule.is_elementwise:
            return ProblemExamination(
                rule, self.sources.solutions(rule, specs), runners, self.judge
            )
        batches = self.batches(rule, specs)
        paper = Paper(rule, batches, self.sources.is_golden, self.witnesses(rule), self._conditions)
        return Examination(paper, runners, self.judge)

    def empty_examination(self, runners: Sequence[Runner], rule: Rule) -> Examination:
        """For inputs that come as a model runs."""
        paper = Paper(rule, (), False, self.witnesses(rule), conditions=False)
        return Examination(paper, runners, self.judge)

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
        items = [*found.get("results", ()), *found.get("values", ())]
        remarks = [*self.sources.remarks(item.cell for item in items), *found.pop("remarks", ())]
        live = [spec for spec in self.specs if not spec.store]
        golden = self.sources.is_golden and command != "model"
        if self._save_path and any(result.graded for result in found["results"]):
            old = replace(self._to_update(), rule=self._tolerance.flags)
            # A recording lacks the witnesses that other runs have added.
            complete = golden and not limits and live == self.specs
            swept = command == "sweep"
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
            golden=golden and command != "sweep",
            limits=limits,
            strict=self._strict,
            optional=self._optional,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            conditions=bool(live) and self._conditions and command not in ("sweep", "eval"),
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


def _told_apart(specs: list[Spec], for_functions: dict[str, str]) -> list[Spec]:
    """Two functions may have one name, as all lambdas do."""
    if for_functions and not any(spec.functions for spec in specs):
        raise UsageError(
            "arrays= and device= go with a function; a file takes 'k.py:f,device=cuda'"
        )
    for index, spec in enumerate(specs):
        if spec.functions:
            specs[index] = spec = replace(spec, options=for_functions)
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
