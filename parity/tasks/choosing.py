"""Makes each backend's task: chooses its cells, and says which of them it must have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from parity.backend import Backend
from parity.core import registry
from parity.core.cell import Cell
from parity.core.dtypes import find_format
from parity.core.format import TF32
from parity.core.op import DIRECTIONS, kind_of
from parity.core.rule import Rule
from parity.errors import UsageError, require_known
from parity.io.tensors.inputs import Inputs
from parity.recordings.outputs import OutputsFile

from .coverage import implied_by
from .running import RunningReferences
from .selection import Selection, without_frozen
from .settings import Settings
from .sources import Sources
from .spec import Spec
from .task import FusedTask, Task


def op_task(spec: Spec, settings: Settings, activations: Sequence[str], sources: Sources) -> Task:
    """The task of a backend that is graded on ops of the catalogue, or on formulas."""
    rules = _op_rules(spec, settings, activations, sources)
    first_direction = (settings.directions or DIRECTIONS)[0]
    owed, implied = set(), {}
    for rule in rules:
        if premise := implied_by(spec, rule.cell, asked=bool(settings.asked_directions)):
            implied[rule.key] = premise
        rule.interval  # noqa: B018 (A range that holds no input is refused before any work.)
        # A cell that was asked for by name is not skipped for want of a published bound.
        if rule.gap and spec.named and rule.direction == first_direction:
            owed.add(rule.key)
    return Task(spec, settings, tuple(dict.fromkeys(rules)), frozenset(owed), implied)


def _op_rules(
    spec: Spec, settings: Settings, activations: Sequence[str], sources: Sources
) -> list[Rule]:
    contract, directions, inputs = settings.contract, settings.directions, sources.inputs
    if contract.assume:
        raise UsageError("assume says what a fused kernel needs, so it goes with a reference")
    if contract.as_good_as == TF32.name:
        raise UsageError("tf32 goes with a reference; as_good_as float16 has as many bits")
    selection = Selection(
        activations=activations,
        out=settings.out_format,
        formats=settings.formats,
        directions=directions,
        contract=contract,
        elementwise_only=inputs is not None,
    )
    rules = selection.rules(spec, sources.recorded)
    if isinstance(spec.store, OutputsFile):
        spec.store.bind(rules)
    if spec.instances is not None:
        rules = [rule for rule in rules if rule.instance in spec.instances]
    if inputs and inputs.captured and not (settings.formats or spec.store):
        retyped = (typed for rule in rules for typed in _in_captured_formats(rule, inputs))
        rules = list(dict.fromkeys(retyped))
    return without_frozen(rules, settings.frozen)


def _in_captured_formats(rule: Rule, inputs: Inputs) -> list[Rule]:
    """The rule in each format in which a captured module ran its activation, or else as it is."""
    formats = dict.fromkeys(map(inputs.captured_type, inputs.captured.get(rule.instance, ())))
    return [Rule(replace(rule.cell, fmt=fmt), rule.contract) for fmt in formats] or [rule]


def fused_task(
    spec: Spec, settings: Settings, activations: Sequence[str], references: RunningReferences
) -> FusedTask:
    """The task of a kernel that is graded against a user's reference, which this starts.

    The kernel owes every output and gradient that the reference has, but for its buffers.
    """
    from parity.references.cells import PARAMETERS

    contract, directions, asked = settings.contract, settings.directions, settings.asked_directions
    if activations and spec.instances is None:
        raise UsageError("the reference says what the kernel computes, so it takes no -a")
    require_known("input to freeze", settings.frozen, ["parameters"])
    kinds = {kind_of(direction) for direction in directions} or set(DIRECTIONS)
    wants_gradients = ("gradient" in kinds) if asked else None
    examples = references.examples_for(spec, settings, wants_gradients)

    cells = [cell for each in examples for cell in each.cells if kind_of(cell.direction) in kinds]
    if len({cell.key for cell in cells}) < len(cells):
        raise UsageError("these types give the reference the same cells, so check one at a time")
    interface = examples[0].interface
    # An older recording has no gradients for the weights that a function closes over.
    lacks_weights = spec.store and all(key.direction != PARAMETERS for key in spec.store.cells)
    if settings.frozen or (lacks_weights and interface.is_a_closure):
        cells = [cell for cell in cells if cell.direction != PARAMETERS]
    if not cells or ("gradient" in asked and all(cell.direction == "forward" for cell in cells)):
        lacking = directions[-1] if directions else "gradient"
        raise UsageError(f"the reference has no {lacking} to grade")

    buffers = {result for result, name in interface.written.items() if name in interface.state}
    owed = frozenset(cell.key for cell in cells if not buffers.issuperset(cell.results))
    rules = tuple(Rule(cell, contract) for cell in cells)
    return FusedTask(spec, settings, rules, owed, examples=examples)


def captured_task(inputs: Inputs, settings: Settings, asked: Sequence[Rule]) -> Task | None:
    """The task that grades a captured module's own outputs, where it spells an activation out.

    None if it has no outputs for any activation of the `asked` forward cells.
    """
    from parity.recordings.captured import Captured

    store = Captured(inputs)
    instances = {rule.instance for rule in asked if rule.direction == "forward"}
    cells = (
        Cell(registry.find_instance(key.activation), find_format(key.dtype), "forward")
        for key in store.cells
    )
    rules = [Rule(cell, settings.contract) for cell in cells if cell.instance in instances]
    if not rules:
        return None
    spec = Spec(store.label, store.label, Backend, {}, store=store)
    return Task(spec, settings, tuple(dict.fromkeys(rules)))


def with_varied_params(task: Task) -> Task:
    """Adds cells at other values of the ops' parameters, if the backend is a user's function."""
    if not (task.spec.backend.varies_params and task.settings.conditions):
        return task
    keys = {rule.key for rule in task.rules}
    varied = [
        replace(rule, cell=cell)
        for rule in task.rules
        if not rule.gap
        for cell in rule.cell.with_other_params()
        if cell.key not in keys
    ]
    return replace(task, rules=tuple(dict.fromkeys([*task.rules, *varied])))
