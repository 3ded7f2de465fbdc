"""Finds a run's kernels and references in files that hold them under other names.

One function may have several labels, as when a package exports it from one of its modules. And
release 0.2.0 called a function from Python by its bare name, `f`, or `reference:f` as a reference.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from parity.baseline import Baseline
from parity.baseline.entries import Key
from parity.core import registry
from parity.core.cell import CellKey
from parity.recordings.recording import Recording

from .spec import Spec, read_spec
from .task import FusedTask, Task

_BARE_REFERENCE = "reference:"


@dataclass(frozen=True)
class Renaming:
    """The keys under which one baseline holds a run's cells, where those are not the run's."""

    stored: dict[Key, Key] = field(default_factory=dict)
    """The baseline's key, by the run's."""
    saved: dict[Key, Key] = field(default_factory=dict)
    """The key that each of those cells is to be saved under."""

    @classmethod
    def of(cls, known: Baseline, tasks: Sequence[Task]) -> Renaming:
        held = {*known.graded, *known.entries}
        labels = _labels_by_text([task.spec for task in tasks], {label for label, _ in held})
        renaming = cls()
        for task in tasks:
            label, references = task.spec.label, _reference_names(task)
            contract = known.contract(label)
            for rule in task.rules:
                candidates = (
                    (other, replace(rule.key, activation=activation))
                    for other in labels[task.spec.text]
                    for activation in (rule.key.activation, *references)
                    if contract in (None, known.contract(other))
                )
                key = next((key for key in candidates if key in held), None)
                if key is not None and key != (label, rule.key):
                    renaming.stored[label, rule.key] = key
                    renaming.saved[label, rule.key] = _to_save(key, task.spec, rule.key)
                    contract = known.contract(key[0])
        return renaming

    def for_the_run(self, known: Baseline) -> Baseline:
        """The baseline, with the run's cells under the run's names."""
        return known.renamed({stored: key for key, stored in self.stored.items()})

    def for_the_file(self, updated: Baseline) -> Baseline:
        """The baseline with the names that its file had, but for those of release 0.2.0.

        Whoever saved under such a name may not know the run's.
        """
        return updated.renamed(self.saved)


def _to_save(stored: Key, spec: Spec, cell: CellKey) -> Key:
    """The `stored` key, with the run's label or cell in place of a name of release 0.2.0."""
    label, stored_cell = stored
    is_former = label in spec.former_labels or ":" not in label
    is_bare = stored_cell.activation.startswith(_BARE_REFERENCE)
    return spec.label if is_former else label, cell if is_bare else stored_cell


def rename_recorded_references(tasks: Sequence[Task]) -> None:
    """Has each recording of a fused kernel call its reference what the run does."""
    for task in tasks:
        if isinstance(task, FusedTask) and isinstance(task.spec.store, Recording):
            task.spec.store.rename(_reference_names(task), task.rules[0].key.activation)


def _labels_by_text(specs: Sequence[Spec], in_baseline: set[str]) -> dict[str, list[str]]:
    """The labels that each kernel is looked for under, its own first.

    A label that two of the kernels could go by belongs to the one that it names outright, if any.
    """
    others = {spec.text: list(dict.fromkeys(_other_labels(spec, in_baseline))) for spec in specs}
    claims = Counter(label for labels in others.values() for label in labels)
    taken = {*(spec.label for spec in specs), *registry.entry_points("backends")}
    return {
        spec.text: [spec.label]
        + [
            label
            for label in others[spec.text]
            if label not in taken and (claims[label] == 1 or label == spec.text)
        ]
        for spec in specs
    }


def _other_labels(spec: Spec, in_baseline: set[str]) -> Iterator[str]:
    yield from (*spec.aliases, *spec.former_labels)
    if isinstance(spec.store, Recording) and spec.label not in registry.entry_points("backends"):
        # It has only a label to go by, and may be newer than the baseline, or older.
        yield from _formerly(spec.label)
        namesakes = [label for label in in_baseline if spec.label in _formerly(label)]
        if len(namesakes) == 1:
            yield namesakes[0]


def _formerly(label: str) -> list[str]:
    """What release 0.2.0 called a label's function: from Python, and if named by its file."""
    match = re.match(r"(?P<module>[^:]+):(?P<name>[\w.<>]+)", label)
    if match is None:
        return []
    module, name = match["module"], match["name"]
    file = module if module.endswith(".py") else f"{module.rpartition('.')[2]}.py"
    return [name.rpartition(".")[2], f"{file}:{name}"]


def _reference_names(task: Task) -> list[str]:
    """The other names that the cells of a task's reference may have, if it has one."""
    if not isinstance(task, FusedTask):
        return []
    reference = read_spec(task.settings.reference)
    former = (name if ":" in name else _BARE_REFERENCE + name for name in reference.former_labels)
    labels = (*reference.aliases, *former, *_formerly(reference.label)[1:])
    return [re.sub(r"[\s#=()]", "_", label) for label in labels]  # as in the name of a cell
