"""What a user asked for, checked and understood before any cell is run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from parity.core.contract import Contract
from parity.core.results import Results
from parity.core.rule import Rule
from parity.errors import UsageError
from parity.io import files
from parity.oracle import Expected

from . import choosing
from .baselines import Baselines
from .concluding import results_of
from .options import Options, as_list
from .renaming import rename_recorded_references
from .running import RunningReferences
from .settings import Settings
from .sources import Sources
from .spec import BackendLike, Spec, read_specs
from .task import FusedTask, Task


class Plan:
    """A Task for each backend, and what the tasks share: settings, inputs and baselines.

    `optional` names the backends that may be absent from this machine. A plan with a user's
    reference has workers running; the engine ends them, and `close` does if it is never run.
    """

    tasks: list[Task]
    rules: list[Rule]
    """The cells of all the tasks, each once, in the order in which they are run."""

    def __init__(
        self,
        backends: Sequence[BackendLike | Spec],
        activations: str | Sequence[str] | None,
        optional: Sequence[str] = (),
        /,
        **options: Unpack[Options],
    ) -> None:
        self.settings = settings = Settings.parse(options)
        specs = read_specs(backends, settings.function_options)
        if not specs:
            raise UsageError("name at least one backend")
        self.contract, self.optional = settings.contract, tuple(optional)
        self.timeout, self.jobs, self.progress = settings.timeout, settings.jobs, settings.progress

        has_activations = bool(as_list(activations))
        backends_settings = [_with_settings(spec, settings, has_activations) for spec in specs]
        specs = [spec for spec, _ in backends_settings]
        # Beside a reference, the inputs are its example, and the reference's worker reads them.
        inputs = None if settings.has_reference else settings.inputs
        self.sources = Sources(specs, inputs, settings.formats)
        if settings.repro:
            files.require_folder(settings.repro)

        self.references = RunningReferences(settings.timeout)
        try:
            self._set_tasks(self._choose_tasks(backends_settings, activations))
            rename_recorded_references(self.tasks)
            self.baselines = Baselines(self.tasks, self.contract, settings)
        except BaseException:
            self.close()
            raise
        self.owed = {(task.spec.text, cell) for task in self.tasks for cell in task.owed}
        """Each backend, by its text, with each cell that it owes. A command may add to these."""

    def _choose_tasks(
        self, backends: Sequence[tuple[Spec, Settings]], activations: object
    ) -> list[Task]:
        self.references.start_early([spec for spec, settings in backends if settings.has_reference])
        specs = [spec for spec, _ in backends]
        tasks: list[Task] = []
        for spec, settings in backends:
            try:
                names = _activation_names(activations, specs, self.sources)
                if settings.has_reference:
                    tasks.append(choosing.fused_task(spec, settings, names, self.references))
                else:
                    tasks.append(choosing.op_task(spec, settings, names, self.sources))
            except UsageError as error:
                if spec.entry_options:  # The message must say whose entry in the table is at fault.
                    raise UsageError(f"{spec.text}: {error}") from None
                raise error from None
        return tasks

    def _set_tasks(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self.rules = list(dict.fromkeys(rule for task in tasks for rule in task.rules))
        self._task_by_text = {task.spec.text: task for task in tasks}
        self._positions = {rule: position for position, rule in enumerate(self.rules)}
        self._last_positions = {
            task.spec.text: max((self._positions[rule] for rule in task.rules), default=0)
            for task in tasks
        }

    def add_captured(self) -> None:
        """Adds a task for a captured module that spells an activation out, to grade it too."""
        inputs = self.sources.inputs
        if inputs is None:
            return
        if task := choosing.captured_task(inputs, self.settings, self.rules):
            self._set_tasks([*self.tasks, task])
            self.baselines = Baselines(self.tasks, self.contract, self.settings)

    def vary_params(self) -> None:
        """Has each user's function that takes a parameter graded at other values of it too."""
        if self.is_complete:
            self._set_tasks([choosing.with_varied_params(task) for task in self.tasks])
            self.baselines = Baselines(self.tasks, self.contract, self.settings)

    def close(self) -> None:
        """Ends the workers that the plan has started."""
        self.references.close()

    @property
    def specs(self) -> list[Spec]:
        return [task.spec for task in self.tasks]

    @property
    def contracts(self) -> dict[str, Contract]:
        """Each backend's contract, by the text of its spec."""
        return {task.spec.text: task.contract for task in self.tasks}

    @property
    def fused_tasks(self) -> list[FusedTask]:
        return [task for task in self.tasks if isinstance(task, FusedTask)]

    @property
    def shared_rules(self) -> list[Rule]:
        """The cells on which the backends are set side by side: the stores', if there are any."""
        stored = [task for task in self.tasks if task.spec.store]
        if not stored:
            return list(self.rules)
        return [rule for rule in self.rules if any(task.serves(rule) for task in stored)]

    @property
    def is_complete(self) -> bool:
        """Whether it runs the golden inputs and every witness, which a recording may lack."""
        return self.sources.is_golden and not any(spec.store for spec in self.specs)

    def task_of(self, backend: Spec | str) -> Task:
        """The task of a backend, by its spec or the text of that."""
        return self._task_by_text[backend if isinstance(backend, str) else backend.text]

    def rules_of(self, spec: Spec) -> list[Rule]:
        return list(self.task_of(spec).rules)

    def is_spent(self, spec: Spec, rule: Rule) -> bool:
        """Whether all the backend's cells come before this one."""
        return self._last_positions[spec.text] < self._positions[rule]

    def allowed_jobs(self, wanted: int) -> int:
        """How many of the `wanted` processes can share the work.

        A function from Python, a user's inputs, a reference and a store stay in this process.
        """
        has_local_backend = any(spec.functions or spec.store for spec in self.specs)
        if self.sources.inputs or self.fused_tasks or has_local_backend:
            return 1
        limits = [spec.backend.most_workers(spec.options) or wanted for spec in self.specs]
        return min([wanted, *limits])

    def require_plain_types(self, command: str) -> None:
        """Refuses float8, quantised and mixed types, in the name of `command`."""
        for rule in self.rules:
            if rule.cell.converts:
                raise UsageError(
                    f"{command} takes no float8, quantised or mixed types: "
                    f"for {rule.key.types}, use check"
                )

    def expected(self, rule: Rule, specs: Sequence[Spec]) -> Iterable[Expected]:
        """What is expected of each sample on which these backends are graded together."""
        return self.sources.expected(rule, specs, self.baselines.witnesses(rule).tobytes())

    def results(self, command: str, remarks: Iterable[str] = (), **fields: Any) -> Results:
        """A run's Results, under this plan's terms unless `fields` give others."""
        return results_of(self, command, remarks, fields)


def _with_settings(
    spec: Spec, run_settings: Settings, has_activations: bool
) -> tuple[Spec, Settings]:
    """The spec as it is to be run, and the settings that hold for it."""
    if spec.instances is None:  # Otherwise, whoever chose its instances has also set these two.
        promised = has_activations if spec.store else not spec.backend.catalogued
        spec = replace(spec, promised=promised, named=has_activations or promised)
    settings = Settings.parse(spec.entry_options) if spec.entry_options else run_settings
    if settings.has_reference:
        from .referenced import beside_a_reference

        spec = replace(beside_a_reference(spec, settings), promised=False)
    return spec, settings


def _activation_names(activations: object, specs: Sequence[Spec], sources: Sources) -> list[str]:
    """The activations that were named. Built-in backends default to those of a captured module."""
    names = as_list(activations)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"an activation is a name such as 'gelu', not {activations!r}")
    if not names and sources.inputs and all(spec.backend.catalogued for spec in specs):
        return [instance.name for instance in sources.inputs.captured]
    return names
