"""Runs a program with one of the usual mistakes, to predict what a kernel with it would give.

A mistake reaches the gradients in three ways. It lies in a step of the backward pass; or in the
forward pass, and a sound backward pass reads what that saved; or the author derived the backward
pass from the mistaken formula. For the last, autograd differentiates the mistaken forward pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parity.references.messages import IGNORED_NUMBER, IGNORED_UPSTREAM, Interface
from parity.references.mistake_messages import TapeMistake

from .mistakes import TABLE
from .sites import Sites, StepChange, with_argument
from .truth import Execute, Instruction, Program, Values, exactly

_COST_OF_A_STEP = 4000  # Python takes about as long over a step as torch does over so many values.
_DOES_NOT_FIT = (RuntimeError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
"""What a mistake raises on a form of an operator that it does not fit. The verdict must stand."""
_WITHOUT_UPSTREAM = TapeMistake(
    IGNORED_UPSTREAM,
    "",
    cause="term_dropped",
    words="with an upstream gradient of 1",
    cure="multiply by the gradient that the backward pass is given",
)


def ignored_number(name: str, value: object) -> TapeMistake:
    """That a kernel has the example's value of a plain number built in."""
    words = f"with {name} = {value!r}, as in the example, whatever {name} it is given"
    return TapeMistake(IGNORED_NUMBER, name, cause="constant", words=words, cure=f"pass {name} on")


class MistakenRuns:
    """Of one call, and of the `results` of one cell."""

    def __init__(
        self,
        program: Program,
        interface: Interface,
        inputs: Mapping[str, Tensor],
        results: Sequence[str],
    ) -> None:
        self._whole, self._interface, self._inputs = program, interface, inputs
        self._results = results
        self._sites = self._sites_for(results)
        self._are_gradients = interface.gradients.keys() >= set(results)
        made = (slot for i in self._sites.instructions for slot in i.step.made)
        values = sum(program.shapes[slot].numel() for slot in made)
        self.cost = values + _COST_OF_A_STEP * len(self._sites.instructions)
        """Of one run, in values."""

    def mistakes(self) -> list[TapeMistake]:
        """Those that could change the results, in the order of the table."""
        found = [_WITHOUT_UPSTREAM] if self._are_gradients else []
        for kind, row in TABLE.items():
            found += _listed(kind, self._sites)
            if self._are_gradients and row.has_a_derivative:
                forward = _listed(kind, self._forward_sites)
                found += (replace(mistake, is_differentiated=True) for mistake in forward)
        return found

    def results_with(self, mistake: TapeMistake) -> dict[str, Tensor] | None:
        """None if torch cannot run the mistake, as when it leaves an index out of range."""
        try:
            if mistake == _WITHOUT_UPSTREAM:
                ones = {dy: torch.ones_like(self._inputs[dy]) for dy in self._interface.cotangents}
                return self._sites.program.run({**self._inputs, **ones}, exactly)
            if mistake.is_differentiated:
                return self._differentiated(_executing(mistake, self._forward_sites))
            return self._sites.program.run(self._inputs, _executing(mistake, self._sites))
        except _DOES_NOT_FIT:
            return None

    def _sites_for(self, results: Sequence[str]) -> Sites:
        return Sites(*self._whole.part_for({name: self._whole.results[name] for name in results}))

    @cached_property
    def _forward_sites(self) -> Sites:
        return self._sites_for(list(self._interface.cotangents.values()))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _differentiated(self, execute: Execute) -> dict[str, Tensor]:
        cotangents = self._interface.cotangents
        names = [self._interface.gradients[result] for result in self._results]
        leaves = {name: self._inputs[name].clone().requires_grad_() for name in names}
        outputs = self._forward_sites.program.run({**self._inputs, **leaves}, execute)
        followed = [dy for dy, y in cotangents.items() if outputs[y].requires_grad]
        gradients = torch.autograd.grad(
            [outputs[cotangents[dy]] for dy in followed],
            list(leaves.values()),
            [self._inputs[dy] for dy in followed],
            materialize_grads=True,
        )
        return dict(zip(self._results, gradients, strict=True))


def _changes(kind: str, site: str, sites: Sites) -> Iterator[tuple[Instruction | None, StepChange]]:
    """A row's changes at one site, each with the instruction that it is found in."""
    row = TABLE[kind]
    if row.throughout:
        yield from ((None, change) for change in row.throughout(sites))
    elif row.in_a_step:
        for instruction in sites.by_name.get(site, ()):
            with suppress(*_DOES_NOT_FIT):
                yield from ((instruction, change) for change in row.in_a_step(sites, instruction))


def _listed(kind: str, sites: Sites) -> list[TapeMistake]:
    """A row's mistakes, each once though a loop may repeat its step."""
    row, listed = TABLE[kind], dict[tuple[str, str], TapeMistake]()
    for site in [""] if row.throughout else sites.by_name:
        for instruction, change in _changes(kind, site, sites):
            variant = change.variant or change.words
            if change.is_telling and (site, variant) not in listed:
                mistake = TapeMistake(kind, site, variant, cause=row.cause, cure=row.cure)
                mistake = replace(mistake, words=change.words, as_good_as=row.as_good_as)
                listed[site, variant] = _placed(mistake, instruction or _only_step(change), change)
    return list(listed.values())


def _only_step(change: StepChange) -> Instruction | None:
    """The first of the instructions that it changes, if they all come of one line."""
    lines = {i.step.call.line for i in change.steps if i.step.call}
    numbers = {line and (line.file, line.number) for line in lines}
    return next(iter(change.steps)) if len(numbers) == 1 else None


def _placed(
    mistake: TapeMistake, instruction: Instruction | None, change: StepChange
) -> TapeMistake:
    """The mistake with what is known of the step that it is made in."""
    if instruction is None:
        return mistake
    step = instruction.step
    is_hidden = step.is_backward or step.part_of is not None
    mistake = replace(mistake, is_backward=step.is_backward, is_hidden=is_hidden)
    if change.constant_at is not None:
        mistake = replace(mistake, constant=float(instruction.args[change.constant_at]))
    if step.call and (line := step.call.line):
        words = f"line {line.number} of {Path(line.file).name}"
        mistake = replace(mistake, line=words, source=line.text)
    return mistake


def _executing(mistake: TapeMistake, sites: Sites) -> Execute:
    """Executes the instructions that the mistake changes its way, and the others exactly."""
    changed: dict[Instruction, Execute] = {}

    def refitted(constant: float) -> float:
        return constant * (mistake.factor or 1) if mistake.value is None else mistake.value

    for instruction, change in _changes(mistake.kind, mistake.site, sites):
        if (change.variant or change.words) == mistake.variant:
            changed |= change.steps
            if instruction and change.constant_at is not None:
                changed[instruction] = with_argument(change.constant_at, refitted)

    def execute(instruction: Instruction, values: Values) -> list[Any]:
        return changed.get(instruction, exactly)(instruction, values)

    return execute
