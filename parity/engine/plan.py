"""What a user asked for, checked and understood before any backend starts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Unpack

from parity.core.contract import Contract
from parity.core.format import Format, find_format
from parity.core.op import DIRECTIONS
from parity.core.results import GRADES, Results
from parity.errors import UsageError, require_known
from parity.grading.rule import Rule
from parity.io import files
from parity.oracle import Reference
from parity.recordings.outputs import OutputsFile

from .baselines import Baselines
from .coverage import with_required
from .options import Options, checked, listed, path_of
from .selection import Selection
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
        for index, spec in enumerate(self.specs):
            is_own = bool(listed(activations)) if spec.store else not spec.backend.catalogued
            if spec.instances is None and is_own:
                self.specs[index] = replace(spec, promised=True)
        if not self.specs:
            raise UsageError("name at least one backend")
        allowance = (options.get("ulps"), options.get("rtol"), options.get("atol"))
        self.contract = Contract(*allowance, options.get("fail_on", GRADES[1]))
        types = list(dict.fromkeys(map(find_format, listed(options.get("dtype")))))
        self.sources = Sources(self.specs, options.get("inputs"), types)
        self._own = self._cells(activations, types, options.get("direction"))
        self.rules = list({rule: None for own in self._own.values() for rule in own})
        self.baselines = Baselines(self.specs, self.contract, options)
        self.timeout, self.progress = options["timeout"], options.get("progress", False)
        self._optional, self.conditions = tuple(optional), options.get("conditions", True)
        self.repro = path_of(options.get("repro"))
        if self.repro:
            files.require_folder(self.repro)

    def _cells(
        self, activations: object, types: list[Format], direction: str | None
    ) -> dict[str, dict[Rule, None]]:
        """Each backend's own."""
        names, inputs = listed(activations), self.sources.inputs
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"an activation is a name such as 'gelu', not {activations!r}")
        if not names and inputs and all(spec.backend.catalogued for spec in self.specs):
            names = [instance.name for instance in inputs.captured]
        direction = None if direction == "both" else direction  # which overrides a table's
        require_known("direction", [direction] if direction else [], DIRECTIONS)
        asked, cells = Selection(names, types, direction, self.contract, inputs is not None), {}
        for spec in self.specs:
            rules = asked.rules(spec, self.sources.recorded)
            if isinstance(spec.store, OutputsFile):
                spec.store.bind(rules)
            cells[spec.text] = {
                r: None for r in rules if spec.instances is None or r.instance in spec.instances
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

    def references(self, rule: Rule, specs: Sequence[Spec]) -> Iterable[Reference]:
        """The samples on which these backends are graded together."""
        return self.sources.references(rule.cell, specs, self.baselines.witnesses(rule).tobytes())

    @property
    def is_complete(self) -> bool:
        """Whether it runs the golden inputs and every witness, which a recording may lack."""
        return self.sources.is_golden and not any(spec.store for spec in self.specs)

    def results(self, command: str, remarks: Iterable[str] = (), **fields: Any) -> Results:
        """A run's Results, under this plan's terms unless `fields` give others."""
        cells = [item.cell for item in (*fields.get("results", ()), *fields.get("values", ()))]
        terms = Results(
            command,
            fail_on=self.contract.fail_on,
            baseline=self.baselines.name,
            rule=self.contract.flags,
            remarks=tuple(filter(None, (*self.sources.remarks(cells), *remarks))),
            golden=self.sources.is_golden,
            strict=self.baselines.strict,
            optional=self._optional,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            conditions=self.conditions and not all(spec.store for spec in self.specs),
        )
        found = with_required(self.specs, replace(terms, **fields))
        advice = self.baselines.advice(found)
        return replace(found, remarks=(*found.remarks, advice)) if advice else found


def _told_apart(specs: list[Spec], for_functions: dict[str, str]) -> list[Spec]:
    """Two functions may have one name, as all lambdas do."""
    if for_functions and not any(spec.functions for spec in specs):
        raise UsageError("arrays= and device= go with a function; a file has 'k.py:f,device=cuda'")
    for index, spec in enumerate(specs):
        if spec.functions:
            specs[index] = spec = replace(spec, options=for_functions)
        if spec.functions and any(other.text == spec.text for other in specs[:index]):
            name = f"{spec.text} #{index + 1}"
            specs[index] = replace(spec, text=name, label=name)
    return specs
