"""Joins the results of several runs, such as one on each machine, into one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from parity.core.results import NOT_RUN, CellKey, Result, Results
from parity.errors import UsageError

_TERMS = {"rule": "tolerances", "fail_on": "--fail-on", "strict": "--strict", "limits": "ranges"}


def merged(runs: Mapping[str, Results]) -> Results:
    """`runs` by name. Nothing that failed in one of them is lost.

    A backend whose results differ between runs stands once for each, with the run's name.
    """
    (first_name, first), *_ = runs.items()
    for name, run in runs.items():
        if kind := {"compare": "a comparison", "model": "a model's audit"}.get(run.command):
            raise UsageError(f"{name} is {kind}; merge takes check, sweep and report")
        if not any(result.graded or run.outcome(result) == "error" for result in run.results):
            raise UsageError(f"{name} graded nothing, which a merge would turn into a pass")
        for term, words in _TERMS.items():
            if getattr(run, term) != getattr(first, term):
                raise UsageError(f"{first_name} and {name} were graded with different {words}")

    ran = {r.backend for run in runs.values() for r in run.results if r.status != NOT_RUN}
    own: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for name, run in runs.items():
        for result in run.results:
            if not (result.status == NOT_RUN and result.backend in ran & set(run.optional)):
                own[result.backend, name].append(result)

    seen: dict[tuple[str, CellKey], set[str]] = defaultdict(set)
    for (backend, _), results in own.items():
        for result in results:
            seen[backend, result.cell].add(repr((result, result.regions)))
    disputed = {backend for (backend, _), forms in seen.items() if len(forms) > 1}

    joined: dict[tuple[str, CellKey], Result] = {}
    required = set()
    for (backend, name), results in own.items():
        for result in results:
            if backend in disputed:
                origin = f"{result.origin} @{name}"
                result = replace(result, backend=f"{backend} @{name}", origin=origin)
            joined[result.backend, result.cell] = result
            if backend not in runs[name].optional:
                required.add(result.backend)

    every = list(runs.values())
    commands = {run.command for run in every}
    return replace(
        first,
        command=commands.pop() if len(commands) == 1 else "report",
        results=tuple(joined.values()),
        baseline=", ".join(dict.fromkeys(run.baseline for run in every if run.baseline)) or None,
        remarks=tuple(dict.fromkeys(remark for run in every for remark in run.remarks)),
        golden=all(run.golden for run in every),
        conditions=all(run.conditions for run in every),
        optional=tuple(sorted({backend for backend, _ in joined} - required)),
        created=max(run.created for run in every),
        earlier=None,
        changes=(),
    )
