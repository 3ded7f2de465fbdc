"""What a baseline holds: the accepted faults of each cell, and where it was graded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from parity.core.grades import Symptom
from parity.core.results import CellKey, Region
from parity.core.scope import BROADCAST, Scope

_VECTORS = Scope()

Targets = frozenset[str]
"""Families of instruction sets or devices."""

# The revision that brought each family: an older file cannot say whether a kernel refuses it.
_FIRST_TRIED = {BROADCAST: 4, "types": 3, "history": 3}

Key = tuple[str, CellKey]
"""A backend's label, and a cell."""


@dataclass(frozen=True)
class Entry:
    """One symptom over the inputs from `low` to `high`, with the largest errors seen there.

    The `witness` is an input that shows it.
    """

    symptom: Symptom
    low: float
    high: float
    ulps: float
    absolute: float
    witness: float
    only: Targets = frozenset()
    """The targets that it holds on; empty if it holds on all."""
    reason: str = ""
    swept: bool = False
    """A sweep found it, so a run on fewer inputs cannot narrow it."""
    scope: Scope = _VECTORS
    """In a named sample, the region and the witness are 0."""
    at: frozenset[str] = frozenset()
    """The keys of the family's calls that show it; empty for any."""

    @property
    def region(self) -> Region:
        word = f"{self.symptom.word}@{self.scope}".removesuffix("@")
        return Region(self.symptom.grade, word, self.low, self.high, self.ulps, self.absolute)

    def widened(self, other: Entry) -> Entry:
        """This entry, grown to account for another of its symptom too."""
        return replace(
            self,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            ulps=max(self.ulps, other.ulps),
            absolute=max(self.absolute, other.absolute),
            swept=self.swept or other.swept,
            at=self.at | other.at if self.at else frozenset(),
        )

    @classmethod
    def of(cls, region: Region) -> Entry:
        """The inverse of `region`, but for the witness."""
        word, _, scope = region.symptom.partition("@")
        numbers = region.low, region.high, region.ulps, region.absolute, region.low
        return cls(Symptom[word.upper()], *numbers, scope=Scope.read(scope))


@dataclass(frozen=True)
class Coverage:
    """Where a cell has been graded."""

    seen: Targets
    """The targets that it has been graded on."""
    portable: bool = True
    """Whether it is expected to be graded on other targets too."""
    without: frozenset[str] = frozenset()
    """The cases that the kernel is known to refuse."""
    revision: int = 1
    """The revision of the checks that graded it."""
    refuses: frozenset[str] | None = None
    """The calls under conditions that it is known to refuse; None if that is not known.
    A family's name stands for all of its calls."""

    def expects_refusal(self, call: str) -> bool:
        """Whether it is no news that the kernel refuses this call under a condition.

        It is none either if the baseline is too old to have tried the call.
        """
        family = call.split("/")[-2]
        kind = BROADCAST if call.endswith(f":{BROADCAST}") else family
        if self.refuses is None or self.revision < _FIRST_TRIED.get(kind, 0):
            return True
        return not self.refuses.isdisjoint((call, family))


@dataclass(frozen=True)
class Baseline:
    """The contents of a baseline file."""

    entries: Mapping[Key, tuple[Entry, ...]] = field(default_factory=dict)
    graded: Mapping[Key, Coverage] = field(default_factory=dict)
    """The cells that were graded, clean ones too, so that losing one is noticed."""
    comments: tuple[str, ...] = ()
    rule: tuple[str, ...] = ()
    """The flags of the tolerance that it was graded with. Under another, it would mislead."""
    contracts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The flags of each label whose contract is not `rule`."""

    def contract(self, label: str) -> tuple[str, ...] | None:
        """The flags of the tolerance that the backend `label` was graded with.

        None if the baseline has nothing of that label, or does not say how anything was graded.
        """
        is_here = any(saved_label == label for saved_label, _ in (*self.graded, *self.entries))
        return self.contracts.get(label, self.rule) if is_here and self.graded else None

    def renamed(self, keys: Mapping[Key, Key]) -> Baseline:
        """This baseline with some cells under other keys. Each takes its label's contract along."""
        entries = {keys.get(key, key): value for key, value in self.entries.items()}
        graded = {keys.get(key, key): value for key, value in self.graded.items()}
        contracts = dict(self.contracts)
        for (old, _), (new, _) in keys.items():
            contracts[new] = self.contracts.get(old, self.rule)
        emptied = {label for label, _ in keys} - {label for label, _ in (*entries, *graded)}
        contracts = {label: flags for label, flags in contracts.items() if label not in emptied}
        return replace(self, entries=entries, graded=graded, contracts=contracts)
