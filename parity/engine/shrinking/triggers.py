"""What separates the failing calls from passing ones: an earlier call, or a list of conditions.

A trigger is a conjunction of clauses about sizes, values, integers and plain numbers. Each clause
is guessed from a change that cures the fault. The whole is then held against all the calls that
were made, the plan's and some fresh ones, in two ways: each failing call must meet it, and each
call that meets it must fail. Its words claim only as much as held.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.grading.neighbours import CallInputs, ObservedCall

from .clauses import Clause, best_of
from .discrete_triggers import DiscreteGuesses, of_numbers
from .search import Search
from .size_triggers import SizeGuesses
from .value_triggers import ValueGuesses
from .witness import TriggerWitness, restoring

_MAX_FRESH_SIZE = 1 << 18  # A fresh call is made at the shape of another that has no more values.


def history(search: Search) -> str:
    """Says so if the same call gives other outputs when it is repeated; else it is empty.

    Ordinary values are tried first, since what a kernel keeps may swamp tiny ones.
    """
    first = search.calls.first
    return _when_repeated(search, search.calls.ordinary(first)) or _when_repeated(search, first)


def _when_repeated(search: Search, inputs: CallInputs) -> str:
    first, again = search.graded(inputs), search.graded(replace(inputs))  # A copy is run anew.
    if first is None or again is None:
        return ""
    truth, allowance = first.expected.truth.value, first.expected.allowance[0]
    if not (np.abs(again.got - first.got) > 2 * allowance).any():
        return ""
    if np.median(np.abs(again.got - first.got - truth)) <= np.median(np.abs(truth)) / 4:
        return "right the first time, and wrong when called again: each result is added to the last"
    return "the same call gives other outputs each time: look for a race, or memory that is kept"


def trigger(witness: TriggerWitness, smallest: CallInputs, planned: Sequence[ObservedCall]) -> str:
    """All that a call needs in order to fail, in words. Empty if nothing was found that holds.

    `smallest` is the call that will be shown, and `planned` are those of the plan.
    """
    search, calls = witness.search, witness.search.calls
    vouched = [smallest, *(seen.inputs for seen in planned if seen.is_example and seen.fails)]

    def failing() -> list[CallInputs]:
        return [*(seen.inputs for seen in planned if seen.fails), *search.failing()]

    def chosen(families: Iterable[Iterator[Clause]]) -> list[Clause]:
        """The best clause of each family. None may be at odds with the vouched calls."""
        search.afresh()
        fitting = ((c for c in family if _may_meet(c, vouched)) for family in families)
        return list(filter(None, (best_of(family, failing) for family in fitting)))

    of_sizes = [c for size in calls.axes for c in chosen(SizeGuesses(witness, size).families())]
    search.afresh()
    of_values, unexplained = list(of_numbers(witness)), []
    # If the fault shows on ordinary values, the smallest call needs its own only by chance.
    needs_values = not search.fails(calls.ordinary(calls.first))
    for name in (*calls.varied, *calls.discrete):
        guesses = DiscreteGuesses if name in calls.discrete else ValueGuesses
        of_tensor = chosen(guesses(witness, name).families())
        of_values += of_tensor
        if needs_values and not of_tensor and _passes_with_ordinary(witness, name):
            unexplained.append(name)

    search.afresh()
    guessed = [*of_sizes, *of_values]
    passed = list(filter(search.is_flawless, _fresh_calls(witness, guessed, planned)))
    # Hard values may hide a fault, so they only speak against a trigger that names such values.
    names_values = any(not clause.is_weak for clause in of_values)
    passed += [s.inputs for s in planned if not s.fails and (s.is_ordinary or names_values)]
    passed = [inputs for inputs in passed if _is_no_shorter(inputs, witness.small)]

    kept = [c for c in chosen(iter([clause]) for clause in guessed) if not c.misses(vouched)]
    needed = [clause for clause in kept if not clause.misses(failing())]
    if unexplained or any(_meets(kept, inputs) for inputs in passed):
        return _only_when(needed, unexplained) or _of_the_smallest(kept)
    if len(needed) == len(kept):
        return _when(kept)
    return f"{_when([replace(c, right_side='') for c in kept])}; {_others(kept, planned)}"


def _passes_with_ordinary(witness: TriggerWitness, name: str) -> bool:
    """Whether ordinary values in one tensor cure either call, and do not just fail another way."""
    if name not in witness.needed:
        return False
    restored = map(restoring(witness.search, name), (witness.small, witness.larger))
    return any(map(witness.search.is_clean, restored))


def _may_meet(clause: Clause, failing: Sequence[CallInputs]) -> bool:
    return not clause.misses(failing) or clause.loosened(failing) is not None


def _fresh_calls(
    witness: TriggerWitness, clauses: Sequence[Clause], planned: Sequence[ObservedCall]
) -> Iterator[CallInputs]:
    """The witness at the shapes of the first call and the example, and each clause's probes."""
    models = [witness.search.calls.first, *(seen.inputs for seen in planned if seen.is_example)]
    shapes = {tuple(m.sizes.values()): m.sizes for m in models if m.size <= _MAX_FRESH_SIZE}
    grown = [witness.at(sizes) for sizes in shapes.values()]
    yield from grown
    base = next(filter(witness.search.fails, grown), witness.larger)
    yield from (probe(base) for clause in clauses for probe in clause.probes)


def _meets(clauses: Sequence[Clause], inputs: CallInputs) -> bool:
    return all(clause.holds(inputs) for clause in clauses)


def _is_no_shorter(inputs: CallInputs, small: CallInputs) -> bool:
    """Whether no size is below the smallest failing call's, where a pass is no surprise."""
    return all(inputs.sizes[size] >= length for size, length in small.sizes.items())


def _when(clauses: Sequence[Clause], verb: str = "fails") -> str:
    """The words for calls that fail if they meet all these clauses."""
    right_sides = [clause.right_side for clause in clauses if clause.right_side]
    said = [clause for clause in clauses if not clause.right_side] or clauses
    starts = " and ".join(clause.words for clause in said if clause.is_a_start)
    others = _listed([clause.words for clause in said if not clause.is_a_start])
    conditions = ", ".join(filter(None, (starts, others and f"when {others}")))
    return "; ".join([*right_sides, f"{verb} {conditions}"]) if conditions else ""


def _listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])}, and {words[-1]}" if len(words) > 2 else " and ".join(words)


def _of_the_smallest(clauses: Sequence[Clause]) -> str:
    """The words for clauses that cure the smallest call, but predict neither side."""
    strong = [replace(clause, right_side="") for clause in clauses if not clause.is_weak]
    words = _when(strong, "fails only")
    return words and f"no rule fits every call, but one like the smallest {words}"


def _only_when(clauses: Sequence[Clause], unexplained: Sequence[str]) -> str:
    """The words for clauses that every failing call meets, and some passing ones too."""
    clauses = [clause for clause in clauses if not clause.is_vague]
    if not clauses:
        return ""
    rest = f"for some values of {' and '.join(unexplained)}" if unexplained else "not always then"
    return f"{_when(clauses, 'fails only')}, and {rest}"


def _others(clauses: Sequence[Clause], planned: Sequence[ObservedCall]) -> str:
    """Words for the failing calls that do not meet the clauses."""
    for seen in sorted(planned, key=lambda seen: not seen.is_ordinary):
        if seen.fails and any(clause.misses([seen.inputs]) for clause in clauses):
            return f"it also fails in the case '{seen.about}'"
    return "some other calls fail too"
