"""Which cells each backend is asked for, from what the user named and what is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parity.core import registry
from parity.core.cell import Cell
from parity.core.contract import Contract
from parity.core.format import FLOAT32, FORMATS, Format
from parity.core.op import DIRECTIONS
from parity.core.results import CellKey
from parity.errors import UsageError
from parity.grading.rule import Rule
from parity.recordings.outputs import OutputsFile

from .spec import Spec


@dataclass(frozen=True)
class Selection:
    """Whatever is empty was left to its default."""

    names: Sequence[str]
    types: Sequence[Format]
    direction: str | None
    contract: Contract
    elementwise_only: bool = False
    """The inputs are a user's, so the default is the ops that take any numbers."""

    def rules(self, spec: Spec, recorded: Sequence[CellKey]) -> list[Rule]:
        """A live backend's do not depend on the stores beside it. A store's are those it holds."""
        store, names, types = spec.store, self.names, self.types
        directions: Sequence[str] = [self.direction] if self.direction else DIRECTIONS
        if isinstance(store, OutputsFile):
            types, directions = types or [store.fmt], directions[:1]
        held = list(store.cells) if store else []
        if not names and not held and (store or not spec.backend.catalogued):
            names = list({cell.activation for cell in recorded})
            if len(names) != 1:
                raise UsageError(f"say which activation {spec.text} computes, as in -a gelu")
        catalogue = registry.elementwise() if self.elementwise_only else registry.activations()
        defaults = [cell.activation for cell in held] or catalogue
        try:
            instances = dict.fromkeys(map(registry.find_instance, names or defaults))
        except UsageError as error:
            raise error if names else UsageError(f"{spec.text} holds an {error}") from None
        rules = [
            Rule(Cell(instance, fmt, one), self.contract)
            for instance in instances
            for fmt in types or dict.fromkeys(FORMATS[cell.dtype] for cell in held) or [FLOAT32]
            for one in directions
            if one in instance.op.directions
        ]
        if not rules:
            raise UsageError(f"{next(iter(instances)).name} is graded forward only")
        return [rule for rule in rules if rule.key in held or self._is_missing(rule.key, held)]

    def _is_missing(self, cell: CellKey, held: Sequence[CellKey]) -> bool:
        """What was asked for by name and is not there must be seen to be missing."""
        return not any(
            own.activation == cell.activation
            and (not self.types or own.dtype == cell.dtype)
            and self.direction in (None, own.direction)
            for own in held
        )
