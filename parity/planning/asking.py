"""Which cells each backend is asked for, from what the user named and what is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .. import registry
from ..activation import DIRECTIONS
from ..errors import UsageError
from ..examining.spec import Spec
from ..floats import FLOAT32, TYPES, FloatType
from ..grading.grades import Tolerance
from ..grading.rule import Rule
from ..results import Cell
from ..stored.outputs import OutputsFile


@dataclass(frozen=True)
class Asked:
    """Whatever is empty was left to its default."""

    names: Sequence[str]
    types: Sequence[FloatType]
    direction: str | None
    tolerance: Tolerance
    numbers_only: bool = False
    """The inputs are single numbers, so the default is the element-wise activations."""

    def rules(self, spec: Spec, recorded: Sequence[Cell]) -> list[Rule]:
        """A live backend's do not depend on the stores beside it. A store's are those it holds."""
        store, names, types = spec.store, self.names, self.types
        directions: Sequence[str] = [self.direction] if self.direction else DIRECTIONS
        if isinstance(store, OutputsFile):
            types, directions = types or [store.ftype], directions[:1]
        held = list(store.cells) if store else []
        if not names and not held and (store or not spec.backend.catalogued):
            names = list({cell.activation for cell in recorded})
            if len(names) != 1:
                raise UsageError(f"say which activation {spec.text} computes, as in -a gelu")
        catalogue = registry.elementwise() if self.numbers_only else registry.activations()
        defaults = [cell.activation for cell in held] or catalogue
        try:
            cases = dict.fromkeys(map(registry.find_case, names or defaults))
        except UsageError as error:
            raise error if names else UsageError(f"{spec.text} holds an {error}") from None
        rules = [
            Rule(case, ftype, one, self.tolerance)
            for case in cases
            for ftype in types or dict.fromkeys(TYPES[cell.dtype] for cell in held) or [FLOAT32]
            for one in directions
            if one in case.activation.directions
        ]
        if not rules:
            raise UsageError(f"{next(iter(cases)).name} is graded forward only")
        return [rule for rule in rules if rule.cell in held or self._is_missing(rule.cell, held)]

    def _is_missing(self, cell: Cell, held: Sequence[Cell]) -> bool:
        """What was asked for by name and is not there must be seen to be missing."""
        return not any(
            own.activation == cell.activation
            and (not self.types or own.dtype == cell.dtype)
            and self.direction in (None, own.direction)
            for own in held
        )
