"""What the reference does with each input of integers, and so which other values it may take.

An index that is only read by, and a number that only becomes a float, mean the same in any order.
Anything else may have a structure that a kernel counts on, as offsets and slots to write to have.
"""

from __future__ import annotations

from collections.abc import Iterator

from parity.references.messages import FreeIntegers, IntegerUse

from . import operators
from .dataflow import Dataflow, is_copy
from .operators import Kind
from .trace import Slot, Step, Tape

_PASS_THEM_ON = ("where", "masked_fill", "clamp", "clamp_min", "cat", "stack", "repeat")
_TAKE_AN_INDEX = (
    *("index", "_unsafe_index", "index_select", "gather", "take", "embedding"),
    *("index_add", "scatter_add"),  # An index may repeat in a sum.
)
_TAKE_A_LIST = ("index", "_unsafe_index", "index_put", "_index_put_impl")
_CUT_AN_AXIS = ("slice", "select", "split", "split_with_sizes", "unbind")
_ON_BITS = ("bitwise_", "__and", "__or", "__xor", "__rshift", "__lshift")  # how their names begin
_LEAST_BYTES = 4  # Narrower integers are the codes of a quantised tensor.


def free_integers(tape: Tape) -> dict[str, FreeIntegers]:
    """The tape's inputs whose values may vary, by the steps of its forward pass."""
    free = {}
    for name, slot in _integer_inputs(tape).items():
        copies, steps = _uses_of(slot, tape)
        uses = {_use_in(step, tape) for step in steps}
        has_left_torch = any(tape.has_left_torch(tape.tensors[copy]) for copy in copies)
        if not uses or None in uses or has_left_torch:
            continue
        constants = sorted({c for step in steps if (c := _constant_in(step, tape)) is not None})
        bounds = [length for step in steps for length in _indexed_lengths(step, copies, tape)]
        # A loop over experts compares the index with each in turn.
        listed = [constant for constant in constants if constant >= 0]
        if len(listed) > 1 and listed == list(range(len(listed))):
            bounds, constants = [*bounds, len(listed)], constants[: -len(listed)]
        use: IntegerUse = "index" if "index" in uses else "number"
        free[name] = FreeIntegers(use, min(bounds, default=None), tuple(constants))
    return free


def reaches(tape: Tape) -> dict[str, tuple[int, ...]]:
    """For each input of integers but codes, the lengths that the reference sets its values against.

    An input with a structure depends on a size if these change with that size.
    """
    return {
        name: tuple(_reach_of(slot, tape))
        for name, slot in _integer_inputs(tape).items()
        if not _is_packed(slot, tape)
    }


def _integer_inputs(tape: Tape) -> dict[str, Slot]:
    return {
        name: slot
        for name, slot in tape.inputs.items()
        if not tape.tensors[slot].is_floating_point()
        and tape.tensors[slot].element_size() >= _LEAST_BYTES
    }


def _forward_steps(tape: Tape) -> Iterator[Step]:
    return (step for step in tape.steps if not step.is_backward)


def _gives_floats(step: Step, tape: Tape) -> bool:
    return any(tape.tensors[slot].is_floating_point() for slot in step.made)


def _uses_of(source: Slot, tape: Tape) -> tuple[set[Slot], list[Step]]:
    """The tensors that hold an input's very values, and the steps that do more with them."""
    copies, steps = {source}, []
    for step in _forward_steps(tape):
        if copies.isdisjoint(step.reads):
            continue
        only_selects = step.name in _TAKE_AN_INDEX and copies.isdisjoint(step.reads[1:])
        passes_them_on = is_copy(step) or step.name in _PASS_THEM_ON or only_selects
        if passes_them_on and not _gives_floats(step, tape):
            copies.update(step.made)
        else:
            steps.append(step)
    return copies, steps


def _use_in(step: Step, tape: Tape) -> IntegerUse | None:
    gives_floats = _gives_floats(step, tape)
    if step.name in ("eq", "ne") or _is_a_test_of_sign(step):
        return "index"
    if step.name in _TAKE_AN_INDEX and gives_floats:
        return "index"
    return "number" if gives_floats and operators.kind_of(step.op) is Kind.ARITHMETIC else None


def _is_a_test_of_sign(step: Step) -> bool:
    return step.name in ("ge", "lt") and type(step.args[1]) is int and step.args[1] == 0


def _constant_in(step: Step, tape: Tape) -> int | None:
    """The value that a comparison looks for. One of the sign looks for -1."""
    if _is_a_test_of_sign(step):
        return -1
    if step.name not in ("eq", "ne"):
        return None
    other = step.args[1]
    if other in tape.constants and type(other) is Slot and tape.constants[other].numel() == 1:
        other = tape.constants[other].item()
    return other if type(other) is int else None


def _indexed_lengths(step: Step, indices: set[Slot], tape: Tape) -> list[int]:
    """The lengths of the axes that a step looks up with these indices."""
    shape = tape.tensors[step.reads[0]].shape
    if step.name in ("eq", "ne"):  # A one-hot code compares them with each valid index.
        return [
            tape.tensors[arange.made[0]].numel()
            for other in set(step.reads) - indices
            for arange, *_ in Dataflow(tape).paths_to(other, lambda s: s.name == "arange", is_copy)
        ]
    if indices.isdisjoint(step.reads[1:]) or not shape:
        return []
    if step.name in _TAKE_A_LIST:
        return [length for length, index in zip(shape, step.args[1]) if index in indices]
    if step.name in ("take", "embedding"):
        return [shape.numel() if step.name == "take" else shape[0]]
    axis = operators.argument(step.op, step.args, step.kwargs, "dim")
    return [shape[axis]] if isinstance(axis, int) else []


def _is_packed(source: Slot, tape: Tape) -> bool:
    _, steps = _uses_of(source, tape)
    return bool(steps) and all(step.name.startswith(_ON_BITS) for step in steps)


def _reach_of(source: Slot, tape: Tape) -> Iterator[int]:
    yield from tape.tensors[source].shape
    derived, is_used, is_read_by_python = {source}, False, False
    for step in _forward_steps(tape):
        if derived.isdisjoint(step.reads):
            continue
        is_used = True
        is_read_by_python |= not step.made
        yield from _indexed_lengths(step, derived, tape)
        if not _gives_floats(step, tape):
            derived.update(step.made)
            yield from (length for slot in step.made for length in tape.tensors[slot].shape)
    is_read_by_python |= any(tape.has_left_torch(tape.tensors[slot]) for slot in derived)
    if is_read_by_python:  # Its values may then have set where any axis is cut.
        for step in _forward_steps(tape):
            if step.name in _CUT_AN_AXIS and step.made:
                axis = operators.argument(step.op, step.args, step.kwargs, "dim")
                whole, part = tape.tensors[step.reads[0]], tape.tensors[step.made[0]]
                if part.shape != whole.shape:
                    yield whole.shape[axis]
    elif not is_used:  # Only the kernel knows what it means.
        yield from (n for slot in tape.inputs.values() for n in tape.tensors[slot].shape)
