"""Takes a backend through a schedule, going on past the calls that kill its worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parity.backend import Array
from parity.core.format import Floats, Format
from parity.layout import Layout, poisoned
from parity.runners.calls import FAILED, REFUSED
from parity.runners.execute import Incident, Outcome

from .catalogue import UPSTREAM, Schedule

Run = Callable[[Mapping[str, Array], Sequence[Layout]], Outcome]

_MOST_CRASHES = 2  # in one family: each costs a new worker


@dataclass(frozen=True)
class Outputs:
    """The bits of each element of a schedule. A call that was refused or failed has none."""

    bits: Array
    incidents: tuple[Incident, ...]

    def of_kind(self, *kinds: str) -> list[Incident]:
        return [incident for incident in self.incidents if incident.kind in kinds]


def tensors(plan: Schedule, x: Floats, fmt: Format, gradient: bool) -> dict[str, Array]:
    given = {"x": fmt.pack(x).take(plan.input)}
    if gradient:
        given["dy"] = fmt.pack([1.0, *UPSTREAM]).take(plan.upstream)
    return given


def completed(plan: Schedule, given: Mapping[str, Array], first: Outcome, run: Run) -> Outputs:
    """`first` is the outcome of the whole schedule."""
    calls, outcome = list(range(len(plan.conditions))), first
    rows: slice | Array = slice(None)
    incidents: list[Incident] = []
    crashes: Counter[str] = Counter()
    while outcome.output is None and calls:
        if outcome.incidents:
            fatal = outcome.incidents[0]._replace(call=calls[outcome.incidents[0].call])
            culprit = plan.conditions[fatal.call]
            crashes[culprit.family] += 1
            dropped = [
                call
                for call in calls
                if plan.conditions[call].family == culprit.family
                and (
                    plan.conditions[call].layout == culprit.layout
                    or crashes[culprit.family] >= _MOST_CRASHES
                )
            ]
            why = "not tried, since a call like it failed"
            incidents += [fatal, *(Incident(c, REFUSED, why) for c in dropped if c != fatal.call)]
        else:  # It has hung before, or no longer loads.
            dropped, kind = calls, REFUSED if incidents else FAILED
            incidents += [Incident(call, kind, outcome.reason) for call in calls]
        if calls := [call for call in calls if call not in dropped]:
            rows = np.r_[tuple(map(plan.rows, calls))]
            layouts = [plan.conditions[call].layout for call in calls]
            outcome = run({name: array[rows] for name, array in given.items()}, layouts)

    output = outcome.output
    if incidents or output is None:
        output = poisoned(plan.input.size, given["x"].dtype)
        if outcome.output is not None:
            output[rows] = outcome.output
    incidents += [seen._replace(call=calls[seen.call]) for seen in outcome.incidents if calls]
    return Outputs(output.view(f"u{output.itemsize}"), tuple(incidents))
