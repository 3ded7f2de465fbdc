"""The baselines of one run: that which it is judged by, and that which it saves."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity import baseline
from parity.baseline.standing import WORSE_FACTOR
from parity.core.contract import Contract
from parity.core.impact import MINOR, TOLERATED
from parity.core.limits import Limits, contains, read_limits
from parity.core.results import KNOWN, Result, Results
from parity.core.rule import Rule
from parity.core.scope import REVISION
from parity.errors import UsageError
from parity.io import files

from .renaming import Renaming
from .settings import Settings
from .spec import require_distinct_labels
from .task import Task

_RANGE = "--range="


class Baselines:
    """The baseline that a run is judged by, and the one that it saves. It may have neither."""

    def __init__(self, tasks: Sequence[Task], contract: Contract, settings: Settings) -> None:
        """`contract` is the run's. Each task may have another."""
        specs = [task.spec for task in tasks]
        self._tasks = tasks
        self._specs, self._tolerance_flags = specs, contract.tolerance_flags
        self._contract_by_label = {task.spec.label: task.contract for task in tasks}
        self._path, self._save_path = settings.baseline, settings.save_baseline
        self.known, self._known_renaming = self._read_known()
        """The baseline that the run is judged by."""
        if self._path or self._save_path:
            self._require_one_contract_a_label()
        self.strict = settings.strict
        if self.strict and self.known is None:
            raise UsageError("strict fails on a baseline's stale entries, so it needs a baseline")
        self._with_witnesses = [self.known] if self.known else []
        if self._save_path:
            files.require_writable(self._save_path)
            require_distinct_labels(specs)
            to_update, _ = self._to_update(self._save_path)
            self._with_witnesses.append(to_update)

    def _read_known(self) -> tuple[baseline.Baseline | None, Renaming]:
        """A baseline that this very run is about to make counts as an empty one."""
        if self._path is None:
            return None, Renaming()
        is_also_saved = self._save_path and self._save_path.resolve() == self._path.resolve()
        if is_also_saved and not self._path.exists():
            return baseline.Baseline(), Renaming()
        return self._read(self._path)

    def _require_one_contract_a_label(self) -> None:
        for task in self._tasks:
            if task.contract.flags != self._contract_by_label[task.spec.label].flags:
                raise UsageError(
                    f"a baseline holds one contract for {task.spec.label}, which has two here"
                )

    @property
    def name(self) -> str | None:
        """The path of the known baseline, relative to the working folder if it lies there."""
        if (path := self._path) is None:
            return None
        here = Path.cwd()
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    def advice(self, results: Results) -> str:
        """How to accept what fails against a baseline that is older than today's checks."""
        affected = [r for r in results.results if self._is_older(r) and _has_news(results, r)]
        if not affected:
            return ""
        start = f"{self.name} is older than some checks, so what is NEW may be an old fault; "
        start += "to accept it"
        if any(result.provenance.in_process for result in affected):
            return f"{start}, pass save_baseline={self.name!r}"
        saving = ["--save-baseline", str(self.name)]
        if not (results.golden or results.swept):
            return f"{start}, repeat this run with `{shlex.join(saving)}`"
        return f"{start}, run `{shlex.join([*_command_for(affected, results), *saving])}`"

    def without_tolerated_news(self, results: Results) -> Results:
        """Clears the standing of tolerated findings, which need no entry and so are never NEW."""
        if not self.known:
            return results

        def settled(result: Result) -> Result:
            findings = (
                replace(finding, standing=None)
                if finding.standing != KNOWN and results.tolerates(finding, result)
                else finding
                for finding in result.findings
            )
            return replace(result, findings=tuple(findings))

        return results.with_results(list(map(settled, results.results)))

    def _is_older(self, result: Result) -> bool:
        """Whether the baseline's record of this cell was made before today's checks.

        For a cell that the baseline lacks, its other cells tell.
        """
        records = self.known.graded if self.known else {}
        if record := records.get((result.label, result.cell)):
            return record.revision < REVISION
        return any(other.revision < REVISION for other in records.values())

    def across_inputs(self, result: Result) -> Result:
        """Marks as known each minor finding that is not much larger than the cell's known ones.

        A model's other inputs meet a known fault in other places, so only its size can tell.
        """
        if self.known is None:
            return result
        entries = self.known.entries.get((result.label, result.cell), ())
        sizes = [entry.absolute for entry in entries if entry.absolute < math.inf]
        max_known = WORSE_FACTOR * max(sizes, default=-1)
        findings = (
            replace(finding, standing=KNOWN)
            if finding.impact in (TOLERATED, MINOR) and finding.worst.absolute <= max_known
            else finding
            for finding in result.findings
        )
        return replace(result, findings=tuple(findings))

    def witnesses(self, rule: Rule) -> NDArray[Any]:
        """The bits of the inputs at which the baselines' entries for this cell were found."""
        witnesses = [
            entry.witness
            for known in self._with_witnesses
            for spec in self._specs
            for entry in known.entries.get((spec.label, rule.key), ())
        ]
        return np.unique(rule.fmt.pack(witnesses).view(rule.fmt.unsigned))

    def saved(self, results: Results, *, complete: bool) -> Results:
        """Saves the baseline, if that was asked for, and adds remarks that say so.

        Only a `complete` run drops the entries that no longer show.
        """
        path = self._save_path
        if not path or not any(result.graded for result in results.results):
            return results
        with files.turn_at(path):  # Another run may have saved since this one began.
            old, renaming = self._to_update(path)
            new = self._updated(old, results, complete=complete)
            baseline.write(path, renaming.for_the_file(new))
        gone = sorted(old.graded.keys() - new.graded.keys())
        lost = (f"the baseline no longer expects {label} to have {cell}" for label, cell in gone)
        return replace(results, remarks=(*results.remarks, f"saved the baseline {path}", *lost))

    def _updated(
        self, old: baseline.Baseline, results: Results, *, complete: bool
    ) -> baseline.Baseline:
        """`old` with each backend's results. A backend that is in it keeps its contract."""
        new = old if old.graded else replace(old, rule=self._tolerance_flags, contracts={})
        for label, contract in self._contract_by_label.items():
            flags = old.contract(label)
            if flags is None:  # A sweep's range only narrows that run, so it is not saved.
                flags = contract.tolerance_flags if results.swept else contract.flags
            of_backend = [result for result in results.results if result.label == label]
            covers_all = complete and contains(contract.range, _range_in(flags))
            new = baseline.updated(new, of_backend, complete=covers_all, swept=results.swept)
            if new.contract(label) is not None:
                new = replace(new, contracts={**new.contracts, label: flags})
        return new

    def _to_update(self, path: Path) -> tuple[baseline.Baseline, Renaming]:
        """What a save to `path` starts from: that file, or else the known baseline."""
        if path.is_file():
            return self._read(path)
        return self.known or baseline.Baseline(), self._known_renaming

    def _read(self, path: Path) -> tuple[baseline.Baseline, Renaming]:
        """Reads a baseline under the run's names, and refuses it if it has other contracts."""
        if not path.exists():
            raise UsageError(f"cannot read the baseline {path}: make it with --save-baseline")
        stored = baseline.read(path)
        renaming = Renaming.of(stored, self._tasks)
        known = renaming.for_the_run(stored)
        for label, contract in self._contract_by_label.items():
            flags = known.contract(label)
            if flags is None or _covers(flags, contract):
                continue
            saved = " ".join(flags) or "the default"
            now = " ".join(contract.flags) or "the default"
            raise UsageError(
                f"the baseline was graded with {saved} as its tolerance, not {now}: to give "
                f"{label} another contract, delete its lines from {path}, and save again"
            )
        return known, renaming


def _covers(flags: Sequence[str], contract: Contract) -> bool:
    """Whether the saved `flags` have the contract's tolerance, and at least its range."""
    tolerance = {flag for flag in flags if not flag.startswith(_RANGE)}
    return tolerance == set(contract.tolerance_flags) and contains(_range_in(flags), contract.range)


def _range_in(flags: Sequence[str]) -> Limits | None:
    for flag in flags:
        if flag.startswith(_RANGE):
            return read_limits(flag.removeprefix(_RANGE))
    return None


def _has_news(results: Results, result: Result) -> bool:
    """Whether the cell fails against the baseline."""
    return result.lost or any(results.fails(finding, result) for finding in result.findings)


def _command_for(affected: Sequence[Result], results: Results) -> list[str]:
    """The words of a command that grades the `affected` cells of a run again."""
    cells = [result.cell for result in affected]
    words = ["parity", "sweep" if results.swept else "check"]
    words += dict.fromkeys(result.given for result in affected)
    for activation in dict.fromkeys(cell.activation for cell in cells):
        words += ["-a", activation]
    for dtype in dict.fromkeys(cell.dtype for cell in cells):
        words += ["-d", dtype]
    if cells[0].out_dtype:
        words += ["--out-dtype", cells[0].out_dtype]
    if len({cell.direction for cell in cells}) == 1:
        words += ["--direction", cells[0].direction]
    if not (results.conditions or results.swept):
        words.append("--no-conditions")
    if len({result.contract for result in affected}) == 1:  # Else the table has each one's.
        words += affected[0].contract
    return words
