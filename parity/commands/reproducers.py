"""For each finding, looks for the smallest call that shows it, and has it written to a folder."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.backend import Call, Script
from parity.core import registry
from parity.core.format import BFLOAT16, FLOAT32
from parity.core.grades import Symptom
from parity.core.problem import Problem, packed
from parity.core.results import Finding, Reproducer, Result, Results, Trial
from parity.engine.session import CALL_LENGTH, call_of, called
from parity.engine.spec import Spec
from parity.grading.rule import Rule
from parity.io import files
from parity.layout import Layout
from parity.runners.execute import padded
from parity.runners.runner import Runner

if TYPE_CHECKING:
    from parity.engine.plan import Plan

_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128, 256, CALL_LENGTH, 1 << 18)
_WHOLE_CALL = (Symptom.CALL_FAILED.word, Symptom.INPUT_ALTERED.word)
_THROUGH_PARITY = """\
from parity.backend import Call
from {module} import {name}

kernel = {name}({options!r}).kernel({call!r})


def run(*arrays):
    return kernel.run(*(a.view("{stored}") for a in arrays)).view(arrays[0].dtype)"""


def write_reproducers(plan: Plan, results: Results, folder: Path) -> str:
    """Returns a remark on what was written."""
    wanted = [(r, f) for r in results.results for f in r.findings]
    if results.command == "compare":
        wanted = [(c.sides[m.side], m.finding) for c in results.comparisons for m in c.mismatches]
    rules, numbers = {rule.cell: rule for rule in plan.rules}, Counter[str]()
    made = []
    for spec in {spec.text: spec for spec in plan.specs}.values():
        if not (own := [pair for pair in wanted if pair[0].backend == spec.text]):
            continue
        with plan.session([spec]) as session:
            for result, finding in own:
                rule = rules[result.cell]
                stem = re.sub(r"[^A-Za-z0-9]+", "-", f"{spec.label[-60:]} {result.cell}").strip("-")
                numbers[stem] += 1
                name, trial, script = f"{stem[:200]}-{numbers[stem]}", None, None
                if place := finding.worst.place:
                    problem = _saved(plan, rule, results, spec, place.case, folder / f"{name}.npz")
                    ends, named = (math.nan, math.nan), problem.attributes
                    made.append(Reproducer(name, result, finding, ends, None, None, named))
                    continue
                if result.provenance.repeatable:
                    (runner,) = session.runners
                    trial = _smallest(plan, rule, runner, finding)
                    script = _script(spec, rule, trial, result) if trial else None
                accepted = _accepted(rule, finding, trial)
                made.append(Reproducer(name, result, finding, accepted, trial, script))

    script_of, report_of = (
        registry.load("reports", f"reproducer-{n}") for n in ("script", "report")
    )
    texts = {folder / f"{one.name}.md": report_of(one) for one in made}
    texts |= {folder / f"{one.name}.py": script_of(one) for one in made if one.script}
    files.write_texts(texts)
    remark = f"wrote {len(texts) - len(made)} scripts and {len(made)} bug reports to {folder}"
    return remark if made else f"no findings, so nothing was written to {folder}"


def _saved(plan: Plan, rule: Rule, results: Results, spec: Spec, case: str, path: Path) -> Problem:
    """numpy has no bfloat16, so that is saved as float32."""
    together = plan.specs if results.command == "compare" else [spec]
    problem = next(
        s.problem for s in plan.sources.solutions(rule, together) if s.problem.name == case
    )
    arrays: Any = packed(problem, FLOAT32 if rule.fmt is BFLOAT16 else rule.fmt)
    with files.replacing(path) as file:
        np.savez_compressed(file, **arrays)
    return problem


def _smallest(plan: Plan, rule: Rule, runner: Runner, finding: Finding) -> Trial | None:
    if finding.symptom in _WHOLE_CALL:
        return finding.trial
    fmt = rule.fmt
    for trial in _trials(plan, rule, finding):
        size, index = trial.layout.size, trial.index
        given = {"x": np.resize(fmt.pack(trial.x), size)}
        if rule.direction == "gradient":
            given["dy"] = np.resize(fmt.pack(trial.dy), size)
        (outcome,) = called([runner], rule, given, [trial.layout])
        if outcome.output is None:
            continue
        got = fmt.unpack(outcome.output)
        if len(trial.x) == 1:  # any place may be the faulty one
            index = int(
                np.argmax(got == finding.worst.got) if got[index] != finding.worst.got else index
            )
        if np.array_equal(got[index], finding.worst.got, equal_nan=True):
            return replace(trial, index=index)
    return None


def _trials(plan: Plan, rule: Rule, finding: Finding) -> Iterator[Trial]:
    """Copies of x alone, and failing that the very call in which it was found."""
    x = finding.worst.x
    if found := finding.trial:
        dy = found.dy[found.index % len(found.dy)]
        if finding.when == "upstream":
            yield Trial(Layout.dense(1), (x,), (dy,))
        yield replace(found, x=(x,), dy=(dy,))
        yield found
        return
    yield from (Trial(Layout.dense(length), (x,)) for length in _LENGTHS)
    for batch in plan.batches(rule, []):
        for at in np.flatnonzero(batch.view(rule.fmt.unsigned) == rule.fmt.to_bits(x))[:4]:
            whole = padded(batch)
            for length in (16, 256, CALL_LENGTH):
                part = whole[at - at % length :][:length]
                values = tuple(rule.fmt.unpack(part).tolist())
                yield Trial(Layout.dense(part.size), values, index=int(at % length))


def _script(spec: Spec, rule: Rule, trial: Trial, result: Result) -> Script:
    call: Call = replace(call_of(rule), prepared=spec.backend.prepare(call_of(rule)))
    if script := spec.backend.script(call, spec.options, trial.layout, result.provenance):
        return script
    names = {"module": spec.backend.__module__, "name": spec.backend.__name__}
    stored = rule.fmt.dtype.name
    return Script(
        _THROUGH_PARITY.format(**names, options=dict(spec.options), call=call, stored=stored)
    )


def _accepted(rule: Rule, finding: Finding, trial: Trial | None) -> tuple[float, float]:
    """The rule itself is asked about the floats at the ends of the allowance and of the range."""
    fmt, x = rule.fmt, np.array([finding.worst.x])
    with np.errstate(all="ignore"):
        truth = rule.truth(x)
        rounded = float(fmt.round(truth.value)[0])
        if not np.isfinite(rounded):
            return rounded, rounded
        ends = truth.value + np.array([-1, 1]) * rule.allowance(truth)[0]
        marks = fmt.round([*ends, *rule.case.range(rule.direction, fmt), 0, rounded])
        near = fmt.step(marks[np.isfinite(marks), None], np.arange(-2, 3)).ravel()
        graded = rule.grade(np.resize(x, near.size), near)
    good = np.append(near[~graded.failing & graded.measured], rounded)
    dy = trial.dy[trial.index % len(trial.dy)] if trial else 1.0
    low, high = sorted(fmt.round([good.min() * dy, good.max() * dy]).tolist())
    return low, high
