"""Follows values through a tape: which step made a tensor, and where each of its places went."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from parity.core.dtypes import FLOAT8S

from . import operators
from .trace import Slot, Step, Tape, mapped

Path = list[Step]
"""Steps that each take the result of the one before, from a source to a target."""

_LONGEST_PATH = 24  # Attention takes about a dozen steps from its scores to its second product.
_MOVES = ("cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather")
_NARROW_TYPES = (torch.float16, torch.bfloat16, *(getattr(torch, fmt.name) for fmt in FLOAT8S))


def is_view(step: Step) -> bool:
    return step.name == "_unsafe_view" or (step.op.is_view and step.name != "to")


def is_copy(step: Step) -> bool:
    """Whether it only moves values or changes their type."""
    return is_view(step) or step.name in (*operators.CASTS, "clone", "contiguous")


def is_place_by_place(step: Step) -> bool:
    return is_view(step) or operators.is_elementwise(step.op)


def keeps_places(step: Step) -> bool:
    """Whether each place of its result comes from one place of an operand."""
    return is_place_by_place(step) or step.name in (*_MOVES, "copy")


def sources_of(step: Step) -> list[Slot]:
    """The tensors whose values it reads. `copy_` only overwrites its first."""
    return step.reads[1:] if step.name == "copy" else step.reads


class Dataflow:
    """Of the steps that a tape has so far."""

    def __init__(self, tape: Tape) -> None:
        self.tensors = tape.tensors
        self.makers = {slot: step for step in tape.steps for slot in step.made}
        self._steps = tape.steps
        self._positions = {slot: at for at, step in enumerate(tape.steps) for slot in step.made}
        self.narrow_sources: dict[Slot, torch.dtype] = {}
        """For each float that comes of one with 16 bits or fewer, that type."""
        self.short: set[Slot] = set()
        """Those of them that still hold no more bits than that."""
        for slot in (*tape.inputs.values(), *tape.constants):
            self._note_type(slot, None)
        for step in tape.steps:
            for slot in step.made:
                self._note_type(slot, step)

    def paths_to(
        self, target: Slot, is_source: Callable[[Step], bool], through: Callable[[Step], bool]
    ) -> Iterator[Path]:
        """Each begins with a source, and reaches `target` by steps that it may go `through`."""
        waiting: list[tuple[Slot, Path]] = [(target, [])]
        seen = {target}
        while waiting:
            slot, later = waiting.pop()
            if (step := self.makers.get(slot)) is None or len(later) > _LONGEST_PATH:
                continue
            if is_source(step):
                yield [step, *later]
            elif through(step):
                unseen = [read for read in dict.fromkeys(sources_of(step)) if read not in seen]
                seen.update(unseen)
                waiting += [(read, [step, *later]) for read in unseen]

    def origins(self, source: Slot, target: Slot) -> Tensor:
        """For each place of `target`, the flat index of the place of `source` that it came from, or
        -1. The steps between them are run on those indices."""
        shape = self.tensors[source].shape
        numbers = {source: torch.arange(1, shape.numel() + 1).view(shape)}  # 0 stands for none.
        first = self._positions.get(source, -1) + 1
        for step in self._steps[first : self._positions[target] + 1]:
            if keeps_places(step) and not numbers.keys().isdisjoint(sources_of(step)):
                numbers.update(zip(step.made, self._moved(step, numbers)))
        return numbers[target] - 1

    def _moved(self, step: Step, numbers: Mapping[Slot, Tensor]) -> list[Tensor]:
        """Where a step puts the places that these numbers stand for, in each of its results."""
        shape = self.tensors[step.made[0]].shape
        known = [numbers[slot] for slot in sources_of(step) if slot in numbers]
        if step.name in ("view", "_unsafe_view"):
            return [known[0].reshape(shape)]
        if not is_view(step) and step.name not in _MOVES:
            return [max(known, key=Tensor.numel).expand(shape)]

        def stand_in(slot: Slot) -> Tensor:
            tensor = self.tensors[slot]
            is_an_index = not tensor.is_floating_point()
            return numbers.get(slot, tensor if is_an_index else torch.zeros(tensor.shape).long())

        moved = step.op(*mapped(stand_in, Slot, step.args), **step.kwargs)
        return list(moved) if isinstance(moved, (list, tuple)) else [moved]

    def distinct_values(self, slot: Slot) -> int:
        """A broadcast repeats its values, and counts each once."""
        tensor = self.tensors[slot]
        lengths = (length for length, stride in zip(tensor.shape, tensor.stride()) if stride)
        return torch.Size(lengths).numel()

    def _note_type(self, slot: Slot, step: Step | None) -> None:
        dtype = self.tensors[slot].dtype
        if dtype in _NARROW_TYPES:
            self.narrow_sources[slot] = dtype
            self.short.add(slot)
        elif step is not None and dtype.is_floating_point:
            sources = [self.narrow_sources[s] for s in step.reads if s in self.narrow_sources]
            if sources:
                self.narrow_sources[slot] = sources[0]
            is_exact = operators.kind_of(step.op) is operators.Kind.EXACT or is_copy(step)
            if sources and is_exact and self.short.issuperset(step.reads):
                self.short.add(slot)
