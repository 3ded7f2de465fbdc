"""What a user asked for, checked and understood before any backend starts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Unpack

from numpy.typing import NDArray

from parity.activation import DIRECTIONS
from parity.commands.reproducers import write_reproducers
from parity.core.format import Format, find_format
from parity.core.grades import Tolerance
from parity.core.results import GRADES, Result, Results
from parity.errors import UsageError
from parity.grading.rule import Rule
from parity.io import files
from parity.io.progress import Heartbeat
from parity.recordings.outputs import OutputsFile
from parity.runners.runner import Runner

from .baselines import Gate
from .examination import Examination, Paper
from .options import Options, checked, choice, listed, path_of
from .problems import ProblemExamination
from .selection import Asked
from .session import Session
from .sources import Sources
from .spec import BackendLike, Spec, read_spec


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
        options = checked(options)
        own: Any = {key: options.get(key) for key in ("arrays", "device") if key in options}
        self.specs = _told_apart([read_spec(backend) for backend in backends], own)
        if not self.specs:
            raise UsageError("name at least one backend")
        self._tolerance = Tolerance(options.get("ulps"), options.get("rtol"), options.get("atol"))
        types = list(dict.fromkeys(map(find_format, listed(options.get("dtype")))))
        self.sources = Sources(self.specs, options.get("inputs"), types)
        self._own = self._cells(activations, types, options.get("direction"))
        self.rules = list({rule: None for own in self._own.values() for rule in own})
        self._fail_on = choice("grade to fail on", options.get("fail_on", GRADES[1]), GRADES[1:])
        self.gate = Gate(self.specs, self._tolerance, options)
        self.timeout, self.progress = options["timeout"], options.get("progress", False)
        self._optional, self._conditions = tuple(optional), options.get("conditions", True)
        self._repro = path_of(options.get("repro"))
        if self._repro:
            files.require_folder(self._repro)

    def _cells(
        self, activations: object, types: list[Format], direction: str | None
    ) -> dict[str, dict[Rule, None]]:
        """Each backend's own."""
        names, inputs = listed(activations), self.sources.inputs
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"an activation is a name such as 'gelu', not {activations!r}")
        if not names and inputs and all(spec.backend.catalogued for spec in self.specs):
            names = [case.name for case in inputs.captured]
        direction = direction and choice("direction", direction, DIRECTIONS)
        asked, cells = Asked(names, types, direction, self._tolerance, inputs is not None), {}
        for spec in self.specs:
            rules = asked.rules(spec, self.sources.recorded)
            if isinstance(spec.store, OutputsFile):
                spec.store.bind(rules)
            cells[spec.text] = {
                r: None for r in rules if spec.cases is None or r.case in spec.cases
            }
        return cells

    @property
    def shared_rules(self) -> list[Rule]:
        """The cells on which the backends are set side by side: the stores', if there are any."""
        stored = [self._own[spec.text] for spec in self.specs if spec.store]
        return [rule for rule in self.rules if not stored or any(rule in own for own in stored)]

    def serves(self, spec: Spec, rule: Rule) -> bool:
        return rule in self._own[spec.text]

    def session(self, specs: Sequence[Spec] = ()) -> Session:
        return Session(specs or self.specs, self.timeout)

    @contextmanager
    def running(self, rules: Sequence[Rule]) -> Iterator[tuple[Session, Iterator[Rule]]]:
        """A session, and these cells in turn with a sign of life."""
        with Heartbeat("starting", shown=self.progress) as heartbeat, self.session() as session:
            yield session, heartbeat.through(rules, lambda rule: rule.cell)

    def check(self, command: str = "check") -> Results:
        """Grade every backend on every cell."""
        with self.running(self.rules) as (session, rules):
            results = [result for rule in rules for result in self.results(session, rule)]
        return self.conclude(command, results=results)

    def compare(self) -> Results:
        with self.running(self.shared_rules) as (session, rules):
            comparisons = [self.examination(session.started, rule).compare() for rule in rules]
        results = [side for comparison in comparisons for side in comparison.sides]
        return self.conclude("compare", results=results, comparisons=comparisons)

    def results(self, session: Session, rule: Rule) -> list[Result]:
        """Live backends are graded together, and each store on its own inputs."""
        serving = [pair for pair in session.started if self.serves(pair[0], rule)]
        live = [pair for pair in serving if not pair[0].store]
        found: dict[Runner, Result] = {}
        for group in filter(None, [live, *([pair] for pair in serving if pair[0].store)]):
            runners = (runner for _, runner in group)
            found |= dict(zip(runners, self.examination(group, rule).check(), strict=True))
        return [found[runner] for _, runner in serving]

    def batches(self, rule: Rule, specs: Sequence[Spec]) -> Iterator[NDArray[Any]]:
        return self.sources.batches(rule, specs, self.gate.witnesses(rule))

    def examination(
        self, group: Sequence[tuple[Spec, Runner]], rule: Rule
    ) -> Examination | ProblemExamination:
        specs, runners = [spec for spec, _ in group], [runner for _, runner in group]
        if not rule.is_elementwise:
            solutions = self.sources.solutions(rule, specs)
            return ProblemExamination(rule, solutions, runners, self.gate.judge)
        batches, witnesses = self.batches(rule, specs), self.gate.witnesses(rule)
        paper = Paper(rule, batches, self.sources.is_golden, witnesses, self._conditions)
        return Examination(paper, runners, self.gate.judge)

    def conclude(
        self, command: str, limits: tuple[str, str] | None = None, **found: Any
    ) -> Results:
        """The Results of carrying out this plan. Saves the baseline, if that was asked for."""
        items = [*found.get("results", ()), *found.get("values", ())]
        remarks = [*self.sources.remarks(item.cell for item in items), *found.pop("remarks", ())]
        live = [spec for spec in self.specs if not spec.store]
        golden = self.sources.is_golden and command != "model"
        # A recording lacks the witnesses that other runs have added.
        complete = golden and not limits and live == self.specs
        remarks += self.gate.save(
            found.get("results", ()), complete=complete, swept=command == "sweep"
        )
        parts: Any = {name: tuple(items) for name, items in found.items()}
        results = Results(
            command,
            **parts,
            fail_on=self._fail_on,
            baseline=self.gate.name,
            rule=self._tolerance.flags,
            remarks=tuple(filter(None, remarks)),
            golden=golden and command != "sweep",
            limits=limits,
            strict=self.gate.strict,
            optional=self._optional,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            conditions=bool(live) and self._conditions and command not in ("sweep", "eval"),
        )
        if self._repro:
            remark = write_reproducers(self, results, self._repro)
            results = replace(results, remarks=(*results.remarks, remark))
        return results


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
