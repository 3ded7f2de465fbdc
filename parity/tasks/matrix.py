"""From a repository's `[tool.parity]` table, and what the command line adds, to a Plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from parity.core import registry
from parity.core.contract import ALLOWANCES
from parity.core.op import Instance
from parity.errors import UsageError
from parity.io.project import Project

from .options import Options
from .plan import Plan
from .spec import Spec, catalogued, read_spec, require_distinct_labels

_ALLOWANCE_KEYS = {key for kind in ALLOWANCES for key in kind}
_NOT_FOR_A_REFERENCE = {"dtype", "out_dtype", "contract", "large", "range", "frozen"}


@dataclass(frozen=True)
class Matrix:
    """What a repository's table asks for. Nothing has been started for it yet."""

    specs: list[Spec]
    activations: list[str]
    optional: list[str]
    """The backends that may be absent."""
    options: Mapping[str, Any]

    def plan(self, specs: Sequence[Spec]) -> Plan:
        """The plan for some of its backends. This starts the references of those that have one."""
        return Plan(specs, self.activations, self.optional, **self.options)


def project_plan(
    project: Project,
    backends: Sequence[str] = (),
    activations: Sequence[str] = (),
    require: Sequence[str] = (),
    **options: Unpack[Options],
) -> Plan:
    """The plan of a repository's whole table. The arguments are those of `read_matrix`."""
    if options.get("reference") is not None:
        _read_backends(project, backends, require)  # This refuses a name that is amiss.
        return Plan(list(backends), list(activations), (), **options)
    matrix = read_matrix(project, backends, activations, require, **options)
    return matrix.plan(matrix.specs)


def read_matrix(
    project: Project,
    backends: Sequence[str] = (),
    activations: Sequence[str] = (),
    require: Sequence[str] = (),
    **options: Unpack[Options],
) -> Matrix:
    """A repository's table, with what the command line says.

    The arguments take the place of the table's settings, except that `require` adds to them.
    A backend may be absent unless it is required, or named in `backends`.
    """
    specs, required = _read_backends(project, backends, require)
    asked = list(map(registry.find_instance, activations))
    instances = [_instances(spec, project, asked) for spec in specs]  # a list for each backend
    if options.get("inputs") is not None and not asked:
        instances = [[each for each in chosen if each.op.elementwise] for chosen in instances]
    all_instances = [instance for chosen in instances for instance in chosen]
    fused = {spec.text for spec in specs if _has_reference(spec, project) and not asked}
    if not all_instances and not fused:
        wanted = activations[0] if activations else "an element-wise activation, as --inputs needs"
        raise UsageError(f"none of the kernels in {project.file} computes {wanted}")
    for instance in asked:
        if instance not in all_instances:
            raise UsageError(f"none of the kernels in {project.file} computes {instance.name}")

    run_options = _overridden(project.options, options)
    if "baseline" in run_options:
        require_distinct_labels(specs)
    to_grade = []
    for spec, chosen in zip(specs, instances, strict=True):
        named = bool(asked or project.activations or project.kernels.get(spec.text))
        spec = replace(
            _with_entry(spec, project, options),
            instances=frozenset(chosen),
            required=spec.text in required,
            named=named,
            promised=named if spec.store else not spec.backend.catalogued,
        )
        if chosen or spec.text in fused:
            to_grade.append(spec)
    present = {*required, *backends}
    optional = [spec.text for spec in specs if spec.backend.catalogued and spec.text not in present]
    return Matrix(to_grade, [instance.name for instance in all_instances], optional, run_options)


def _read_backends(
    project: Project, backends: Sequence[str], require: Sequence[str]
) -> tuple[list[Spec], set[str]]:
    """The backends to run, and the texts of those among them that are required."""
    specs = []
    for text in dict.fromkeys(backends or [*project.backends, *project.kernels] or catalogued()):
        is_from_table = not backends or text in project.kernels
        specs.append(read_spec(text, project.folder if is_from_table else Path()))
    if not backends:
        require = [*require, *project.require]
    required = set()
    for text in require:
        if matching := {
            spec.text for spec in specs if text in (spec.text, spec.label, *spec.aliases)
        }:
            required |= matching
        else:
            specs.append(read_spec(text))
            required.add(text)
    return specs, required


def _has_reference(spec: Spec, project: Project) -> bool:
    return "reference" in project.entries.get(spec.text, ())


def _instances(spec: Spec, project: Project, asked: list[Instance]) -> list[Instance]:
    """The activations to grade one backend on. `asked` are those of the command line."""
    if project.kernels.get(spec.text) or _has_reference(spec, project):
        computed = map(registry.find_instance, project.kernels[spec.text])
        return [instance for instance in computed if not asked or instance in asked]
    if asked or project.activations:
        return asked or list(map(registry.find_instance, project.activations))
    if spec.store:
        held = (registry.find_instance(cell.activation) for cell in spec.store.cells)
        return list(dict.fromkeys(held))
    if not spec.backend.catalogued:
        raise UsageError(f"say which activation {spec.text} computes: with -a, or under `kernels`")
    return [activation.instance() for activation in registry.activations().values()]


def _with_entry(spec: Spec, project: Project, command_line: Mapping[str, Any]) -> Spec:
    """Gives a kernel that has an entry its options: the table's, the entry's, then the user's."""
    entry = project.entries.get(spec.text)
    if not entry:
        return spec
    options = _overridden(_inherited(project.options, entry), command_line)
    if "reference" in entry:
        options = _with_reference(options, entry, project.folder)
    typed = "dtype" in entry and "dtype" not in command_line
    return replace(spec, entry_options=options, typed=typed)


def _with_reference(
    options: Mapping[str, Any], entry: Mapping[str, Any], folder: Path
) -> dict[str, Any]:
    """The options of an entry that has a reference, with that and its example found in `folder`.

    A reference has its own types and inputs, so it inherits no option that speaks of those.
    """
    not_inherited = _NOT_FOR_A_REFERENCE - entry.keys()
    kept = {key: value for key, value in options.items() if key not in not_inherited}
    inputs: Path | Spec | None = None
    if "inputs" in entry:
        file = folder / entry["inputs"]
        inputs = file if file.is_file() else read_spec(entry["inputs"], folder)
    return kept | {"reference": read_spec(entry["reference"], folder), "inputs": inputs}


def _overridden(table: Mapping[str, Any], command_line: Mapping[str, Any]) -> dict[str, Any]:
    """The table's options under the command line's, whose allowance replaces all of the table's."""
    dropped = _ALLOWANCE_KEYS if _ALLOWANCE_KEYS & command_line.keys() else set()
    return {key: value for key, value in table.items() if key not in dropped} | dict(command_line)


def _inherited(table: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    """The table's options under those of a kernel's entry.

    The entry's keys win one by one, but its kind of allowance takes the place of any other kind.
    """
    of_its_kind = {key for kind in ALLOWANCES if entry.keys() & set(kind) for key in kind}
    dropped = _ALLOWANCE_KEYS - of_its_kind if of_its_kind else set()
    return {key: value for key, value in table.items() if key not in dropped} | dict(entry)
