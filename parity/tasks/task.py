"""One backend's share of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

from parity.core.cell import Cell, CellKey
from parity.core.contract import Contract
from parity.core.outcome import UNSUPPORTED
from parity.core.results import Result
from parity.core.rule import Rule

from .settings import Settings
from .spec import Spec

if TYPE_CHECKING:
    from parity.references.cells import FusedCell
    from parity.references.example import Example


@dataclass(frozen=True, eq=False)
class Task:
    """A backend, the cells that it is to be graded on, and the settings that hold for it."""

    spec: Spec
    settings: Settings
    rules: tuple[Rule, ...]
    """Its cells, each under its contract."""
    owed: frozenset[CellKey] = frozenset()
    """The cells that must be graded, and for which no other cell can stand in."""
    implied: Mapping[CellKey, Cell] = field(default_factory=dict)
    """Each derivative that it must have if it has some other cell, and that other cell."""

    @property
    def contract(self) -> Contract:
        return self.settings.contract

    def serves(self, rule: Rule) -> bool:
        """Whether the backend is to be graded on this cell."""
        return rule in self._rule_set

    def lacks_varied_param(self, result: Result) -> bool:
        """Whether `result` only says that the function does not take a parameter that was varied.

        Such a function has the value built in, which is no fault.
        """
        if result.status != UNSUPPORTED or result.lost:
            return False
        return any(rule.cell.varies and rule.key == result.cell for rule in self.rules)

    @cached_property
    def _rule_set(self) -> frozenset[Rule]:
        return frozenset(self.rules)


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedTask(Task):
    """The task of a fused kernel, which is graded against a user's reference."""

    examples: tuple[Example, ...]
    """The running reference, and what it has traced of the user's example, in each type."""

    def by_type(self) -> list[FusedTask]:
        """A task for each example, with its cells alone. The engine runs these."""
        return [
            replace(self, examples=(example,), rules=self._rules_of(example))
            for example in self.examples
        ]

    def _rules_of(self, example: Example) -> tuple[Rule, ...]:
        keys = {cell.key for cell in example.cells}
        return tuple(rule for rule in self.rules if rule.key in keys)

    @property
    def example(self) -> Example:
        """That of a task which has one."""
        (example,) = self.examples
        return example

    @property
    def cells(self) -> list[FusedCell]:
        return [cast("FusedCell", rule.cell) for rule in self.rules]
