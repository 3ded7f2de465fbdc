"""What a kernel's verdict covers: the calls that it answered, and those that it refused."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.core.outcome import Outcome, by_reason

from .layouts import MODES
from .messages import FusedSample, Sizes
from .values import ValueKind, kind_of

MOSTLY = 0.5
_MOST_LISTED = 12
_FAMILIES = {
    "strided": "strided tensors",
    "transposed": "transposed tensors",
    "misaligned": "misaligned tensors",
    "history": "some calls after others",
}


class CallCoverage:
    """Of one kernel in one cell."""

    def __init__(self) -> None:
        self.calls = 0
        self.cases: set[str] = set()
        self.plain_cases: set[str] = set()
        """Those that do not just repeat another under a condition."""
        self.results = Counter[str]()
        """How many calls each was graded in."""
        self._mostly_excused = Counter[str]()
        self._excuses: dict[str, dict[str, None]] = defaultdict(dict)  # each one's cases, in order
        self._shapes: set[object] = set()
        self._taken: dict[str, set[int]] = defaultdict(set)
        self._refusals: list[tuple[Outcome, FusedSample]] = []
        self._refused_shapes: list[Sizes] = []
        self._for_shapes: set[str] = set()  # the names of those cases

    @property
    def shapes(self) -> int:
        return len(self._shapes)

    @property
    def refused(self) -> frozenset[str]:
        """The names of the cases."""
        return frozenset(sample.name for _, sample in self._refusals)

    def answered(self, sample: FusedSample) -> None:
        self.calls += 1
        self.cases.add(sample.name)
        if not sample.when:
            self.plain_cases.add(sample.name)
        self._shapes.add(tuple(sample.sizes.values()) or sample.first.shape)
        for name, length in sample.sizes.items():
            self._taken[name].add(length)

    def count_excuses(self, name: str, excused: int, outputs: int) -> None:
        """Of one result in one call."""
        self.results[name] += 1
        self._mostly_excused[name] += excused > MOSTLY * outputs

    def note_excuse(self, words: str, sample: FusedSample) -> None:
        """Notes what the reference does in a call that has excused outputs."""
        self._excuses[words][sample.about] = None

    def excused(self) -> str:
        """As in "gives NaN in the case 'x with rows of zeros' and 2 more", of the reference."""
        clauses = []
        for words, (first, *others) in self._excuses.items():
            more = f" and {len(others)} more" if others else ""
            clauses.append(f"{words} in the case '{first}'{more}")
        return ", and ".join(clauses)

    def mostly_excused(self, name: str) -> str:
        """Why a pass of this result would say nothing, if most of its calls were excused."""
        return (
            mostly_excused(name) if self._mostly_excused[name] > MOSTLY * self.results[name] else ""
        )

    def refused_by(self, outcome: Outcome, sample: FusedSample, *, is_for_shape: bool) -> None:
        # A refusal's tensors may be large, and only its name is needed.
        bare = replace(sample, tensors={})
        self._refusals.append((outcome, bare))
        if is_for_shape:
            self._refused_shapes.append(sample.sizes)
            self._for_shapes.add(sample.name)

    def untried(self) -> list[str]:
        """Each reason that the kernel gave, with the cases that it gave it for."""
        by_words = by_reason((outcome, sample.name) for outcome, sample in self._refusals)
        return [
            f"on {_some(list(dict.fromkeys(names)))}: {reason}"
            for reason, names in by_words.items()
        ]

    def uncovered(self) -> list[str]:
        """What it refuses, in a few words each."""
        kinds = [*self._refused_sizes()]
        kinds += [_kind_of(s) for _, s in self._refusals if s.name not in self._for_shapes]
        return [f"it refuses {words}" for words in dict.fromkeys(kinds)]

    def _refused_sizes(self) -> Iterator[str]:
        """A refusal is put down to a size only if no other was at a length that it never took."""
        refused: dict[str, set[int]] = defaultdict(set)
        is_unexplained = False
        for sizes in self._refused_shapes:
            new = [name for name, length in sizes.items() if length not in self._taken[name]]
            if len(new) == 1:
                refused[new[0]].add(sizes[new[0]])
            is_unexplained |= not new
        for name, lengths in refused.items():
            yield _pattern(name, sorted(self._taken[name]), sorted(lengths))
        if is_unexplained or (self._refused_shapes and not refused):
            yield "some shapes"


def mostly_excused(name: str) -> str:
    return f"most of {name} cannot be graded, since the reference itself gets it wrong"


def _pattern(name: str, taken: Sequence[int], refused: Sequence[int]) -> str:
    """The plainest rule that accounts for every length that was tried."""
    is_a_noun = name.islower() and len(name) > 2 and name[-1].isalpha() and name[-1] != "s"
    lengths = f"{name}s" if is_a_noun else f"values of {name}"
    if len(taken) == 1:
        return f"{lengths} other than {taken[0]:,}"
    rules, step = [], math.gcd(*taken)
    between = [length for length in refused if taken[0] < length < taken[-1]]
    if all(_is_a_power_of_two(n) for n in taken) and any(n % step == 0 for n in between):
        rules.append("that are no power of two")
        refused = list(filter(_is_a_power_of_two, refused))
    elif any(length % step for length in between):
        rules.append(f"that are no multiple of {step:,}")
        refused = [length for length in refused if length % step == 0]
    if any(length < taken[0] for length in refused):
        rules.append(f"below {taken[0]:,}")
    if longer := [length for length in refused if length > taken[-1]]:
        rules.append(f"from {longer[0]:,} up")
    if others := [f"{n:,}" for n in refused if taken[0] < n < taken[-1]]:
        rules.append(f"such as {', '.join(others[:3])}")
    return f"{lengths} {', or '.join(rules)}"


def _kind_of(sample: FusedSample) -> str:
    if sample.when == "mode":
        return next(f"calls {words}" for mode, words in MODES.items() if sample.name.endswith(mode))
    if sample.when:
        return _FAMILIES[sample.when]
    if sample.name.startswith("parameters-"):
        return "other parameters than the reference's"
    if sample.moved:
        return f"{sample.moved} = {sample.params[sample.moved]}"
    special = {ValueKind.MASKED: "-inf", ValueKind.NAN: "NaN"}
    return special.get(kind_of(sample.change), "some values")


def _is_a_power_of_two(length: int) -> bool:
    return length & (length - 1) == 0


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
