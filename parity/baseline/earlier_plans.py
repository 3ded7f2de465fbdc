"""What a baseline of release 0.2.0 says of a fused kernel's calls today.

Its entries name the cases of another plan, of which only the example is still the same call. So an
entry stands for every case that departs from the example in the ways that its own did: in its
sizes, in its values, or in its layout. Saving the baseline again replaces such entries.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from parity.core.format import FLOAT64
from parity.core.grades import Symptom
from parity.core.results import CellKey, Scope

from .entries import Coverage, Entry

_FIRST_WITH_THE_PLAN = 4  # The first revision of the checks that has today's plan.
_EXAMPLE = "example"
_RESIZED = re.compile(r"(?:ragged|\w+-\d+)(?:-|$)")
_ORDINARY = re.compile(r"|example|weights|ordinary.*|training|parameters-.*")
_NEW_VALUES = re.compile(
    r"(?:^|-)(?:larger|largest|lowest|smallest|tail|dy|opposed|half|shuffled|repeated|far|ends"
    r"|marked|moved|nan)(?:-|$)"
)
_OTHER_SIZES = 16  # So many times larger may the same fault's error be in another case.
_FINITE = (Symptom.DIGITS_LOST, Symptom.FAR_OFF)


def has_an_earlier_plan(cell: CellKey, coverage: Coverage | None) -> bool:
    """Whether the cell is a fused kernel's, and was saved under the plan of release 0.2.0.

    A reference is named as `file.py:function`, and an op's parameters as `elu:alpha=2`.
    """
    is_a_reference = ":" in cell.activation and "=" not in cell.activation
    return is_a_reference and coverage is not None and coverage.revision < _FIRST_WITH_THE_PLAN


def inherited(entries: Iterable[Entry], scope: Scope) -> Iterator[Entry]:
    """Entries for this scope, which account for what those of the earlier plan did."""
    for entry in (entry for entry in entries if stands_for(entry.scope, scope)):
        entry = replace(entry, scope=scope, at=frozenset())
        if scope.case == _EXAMPLE:
            yield entry
        elif _has_new_values(scope, entry):
            # The earlier plan had no values like these, and they may show the fault in any way.
            unbounded = replace(entry, ulps=float("inf"), absolute=float("inf"))
            yield from (replace(unbounded, symptom=symptom) for symptom in Symptom if symptom)
        elif entry.symptom in _FINITE:
            # An error may grow with the values, or in ULP where a truth is small, but not both.
            larger = replace(entry, symptom=Symptom.FAR_OFF)
            yield replace(larger, ulps=_OTHER_SIZES * entry.ulps, absolute=FLOAT64.largest)
            yield replace(larger, ulps=FLOAT64.largest, absolute=_OTHER_SIZES * entry.absolute)
        else:
            yield entry


def stands_for(earlier: Scope, scope: Scope) -> bool:
    """Whether an entry with the `earlier` plan's scope speaks for `scope` in today's plan."""
    if earlier.when:  # A condition was tried on the example alone.
        is_same_tensor = scope.when == "input" or _is_same_output(earlier.output, scope.output)
        return earlier.when == scope.when and is_same_tensor
    if not _is_same_output(earlier.output, scope.output):
        return False
    if scope.case.removesuffix("-training") == _EXAMPLE:
        return earlier.case == _EXAMPLE
    return _departures(earlier.case) <= _departures(scope.case)


def _has_new_values(scope: Scope, entry: Entry) -> bool:
    """Whether the case of `scope` has values that may show the entry's fault in another way.

    Values that overflow a kernel at one size may leave it finite and wrong at another.
    """
    if scope.when == "input":
        return False
    overflows = entry.symptom not in _FINITE and _departures(scope.case) == {"sizes", "values"}
    return overflows or bool(_NEW_VALUES.search(scope.case))


def _is_same_output(earlier: str, name: str) -> bool:
    """Whether the output that the earlier plan called `earlier` is today's `name`.

    An input that the reference writes to was numbered among the returned tensors.
    """
    stem = earlier.rstrip("0123456789")
    return name == earlier or (stem != earlier and (name == stem or name.endswith("_after")))


def _departures(case: str) -> set[str]:
    """The ways in which a case differs from the example, by its name: "sizes" and "values"."""
    departures = set()
    if resized := _RESIZED.match(case):
        departures.add("sizes")
    if not _ORDINARY.fullmatch(case[resized.end() :] if resized else case):
        departures.add("values")
    return departures
