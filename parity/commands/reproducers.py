"""For each finding, looks for the smallest call that shows it, and has it written to a folder."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from parity import oracle
from parity.backend import Array, Script
from parity.core import registry
from parity.core.cell import CALL_LENGTH
from parity.core.dtypes import find_format
from parity.core.format import FLOAT32
from parity.core.grades import Symptom
from parity.core.results import Finding, Reproducer, Result, Results, Trial
from parity.core.rule import Rule
from parity.core.sample import Sample
from parity.engine.session import Session, outcome_of
from parity.grading.matching import accepted
from parity.io import files
from parity.layout import padded
from parity.runners.runner import Runner
from parity.tasks.plan import Plan
from parity.tasks.spec import Spec
from parity.tasks.task import FusedTask, Task

# The lengths at which a vector of copies of one input is tried, shortest first.
_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128, 256, CALL_LENGTH, 1 << 18)
# The lengths of the aligned windows around an input that are tried next.
_WINDOWS = (16, 256, CALL_LENGTH)
_MAX_OCCURRENCES = 4  # of the input in one sample, around which windows are tried
_MAX_LABEL, _MAX_STEM = 60, 200  # characters of a file's name
_WHOLE_CALL = (Symptom.CALL_FAILED.word, Symptom.INPUT_ALTERED.word)
# The script for a backend that writes none of its own: it runs the kernel through this package.
_THROUGH_PARITY = """\
from parity.backend import Call
from {module} import {name}

call = Call(**{call!r})
kernel = {name}({options!r}).kernel(call)


def run(*arrays):
    given = {{name: a for name, a in zip({inputs!r}, arrays) if a is not None}}
    kept = ("int64", "float32")  # These are handed over as they are, whatever type is graded.
    bits = {{name: a if a.dtype in kept else a.view("{stored}") for name, a in given.items()}}
    got = kernel.run(**bits, **call.passed)
    got, dtype = got if isinstance(got, (tuple, list)) else [got], call.output.numpy_type()
    outputs = [y if y.dtype in kept else y.view(dtype) for y in got]
    return outputs if len(outputs) > 1 else outputs[0]"""

_expect = lru_cache(maxsize=4)(oracle.expect)


def with_reproducers(plan: Plan, results: Results) -> Results:
    """Writes a reproducer of each finding, if the plan asks for that, and adds a remark on it."""
    folder = plan.settings.repro
    if not folder:
        return results
    if results.comparisons:
        wanted = [
            (comparison.sides[mismatch.side], mismatch.finding)
            for comparison in results.comparisons
            for mismatch in comparison.mismatches
        ]
    else:
        wanted = [(result, finding) for result in results.results for finding in result.findings]

    reproducers: list[Reproducer] = []
    stem_counts = Counter[str]()
    for task in {task.spec.text: task for task in plan.tasks}.values():
        bare = [
            _bare(task.spec, result, finding, stem_counts)
            for result, finding in wanted
            if result.backend == task.spec.text
        ]
        if bare:
            reproducers += _completed(plan, task, bare, folder)
    return replace(results, remarks=(*results.remarks, _write(reproducers, folder)))


def _bare(spec: Spec, result: Result, finding: Finding, stem_counts: Counter[str]) -> Reproducer:
    """A reproducer that has a name, numbered by `stem_counts`, but no call or script yet."""
    if shrunk := finding.shrunk:
        finding = replace(finding, worst=shrunk.worst, trial=shrunk.trial)
    stem = re.sub(r"[^A-Za-z0-9]+", "-", f"{spec.label[-_MAX_LABEL:]} {result.cell}").strip("-")
    stem_counts[stem] += 1
    return Reproducer(f"{stem[:_MAX_STEM]}-{stem_counts[stem]}", result, finding, None, ())


def _completed(plan: Plan, task: Task, bare: list[Reproducer], folder: Path) -> list[Reproducer]:
    """Gives each of one backend's reproducers its call and script, and saves its tensors."""
    if isinstance(task, FusedTask):
        return [_of_a_fused_kernel(task, reproducer, folder) for reproducer in bare]
    rules = {rule.key: rule for rule in (*plan.rules, *task.rules)}
    with Session([task.spec], plan.timeout) as session:
        (runner,) = session.runners
        return [
            _of_an_op(plan, task.spec, rules[reproducer.result.cell], runner, reproducer, folder)
            for reproducer in bare
        ]


def _write(reproducers: list[Reproducer], folder: Path) -> str:
    """Writes the bug reports and the scripts, and returns a remark that says so."""
    render_script = registry.load("reports", "reproducer-script")
    render_report = registry.load("reports", "reproducer-report")
    reports = {folder / f"{r.name}.md": render_report(r) for r in reproducers}
    scripts = {folder / f"{r.name}.py": render_script(r) for r in reproducers if r.script}
    files.write_texts(reports | scripts)
    if not reproducers:
        return f"no findings, so nothing was written to {folder}"
    return f"wrote {len(scripts)} scripts and {len(reproducers)} bug reports to {folder}"


def _of_an_op(
    plan: Plan, spec: Spec, rule: Rule, runner: Runner, bare: Reproducer, folder: Path
) -> Reproducer:
    """Completes the reproducer of an op. It gets no script if no call would show the finding."""
    result, finding, trial = bare.result, bare.finding, bare.finding.trial
    if trial and trial.sample.repeats > 1:  # No small call shows it.
        trial = None
    elif trial and trial.sample.name:
        types = dict.fromkeys(trial.sample.tensors, rule.fmt.name)
        _save(trial.sample, types, folder / f"{bare.name}.npz")
    elif result.provenance.repeatable and finding.symptom not in _WHOLE_CALL:
        trial = _smallest(plan, rule, runner, finding)
    inputs = (*rule.instance.op.inputs, *rule.cell.cotangents)
    reproducer = replace(bare, trial=trial, inputs=inputs)
    if trial is None or not result.provenance.repeatable:
        return reproducer
    script, ends = _script(spec, rule, trial, result), _accepted(rule, finding, trial)
    return replace(reproducer, script=script, accepted=ends)


def _of_a_fused_kernel(task: FusedTask, bare: Reproducer, folder: Path) -> Reproducer:
    """Completes the reproducer of a fused kernel.

    Its script lays the tensors out by itself, and so is given them dense.
    """
    part = next(p for p in task.by_type() if any(r.key == bare.result.cell for r in p.rules))
    interface, ran = part.example.interface, bare.result.provenance
    trial, shrunk = bare.finding.trial, bare.finding.shrunk
    assert trial is not None, "each of its calls is a named sample"
    sample = trial.sample
    _save(sample, interface.dtypes, folder / f"{bare.name}.npz")
    dense = Trial(replace(sample, layouts={}), trial.at, trial.source)
    reproducer = replace(bare, trial=dense, inputs=tuple(sample.tensors), types=interface.dtypes)
    if shrunk is None or not ran.repeatable:
        return reproducer
    host: Any = task.spec.backend
    framework = ran.library.rpartition(" ")[2].lower()
    script = host.reproducer(task.spec.options, interface, sample, framework, shrunk.worst.truth)
    return replace(reproducer, script=script, accepted=shrunk.accepted)


def _save(sample: Sample, types: Mapping[str, str], path: Path) -> None:
    """Saves the tensors of a named sample, which is too large for a script, as an .npz file.

    `types` has each tensor's dtype. One that numpy lacks is saved as float32.
    """
    arrays: Any = dict(sample.tensors)
    for name, array in sample.tensors.items():
        if "float" in types[name] and array.dtype.kind == "u":
            arrays[name] = FLOAT32.pack(find_format(types[name]).unpack(array))
    with files.replacing(path) as file:
        np.savez_compressed(file, **arrays)


def _smallest(plan: Plan, rule: Rule, runner: Runner, finding: Finding) -> Trial | None:
    """Of an element-wise kernel's calls, the first that gives the finding's output again."""
    x = rule.fmt.pack([finding.worst.x])
    if finding.trial:
        candidates = _calls_near_trial(rule, finding.trial, finding.when)
    else:
        candidates = _calls_with_input(plan, rule, x)
    for sample, index in candidates:
        outcome = outcome_of(runner, rule.cell, sample)
        if outcome.status:
            continue
        got = rule.out.unpack(outcome.flat)
        same = (got == finding.worst.got) | (np.isnan(got) & np.isnan(finding.worst.got))
        if not same[index] and sample.first.tobytes() == x.tobytes() * got.size:
            index = int(np.argmax(same))  # Among copies of x, any place may be the faulty one.
        if same[index]:
            elsewhere = finding.trial.elsewhere if finding.trial else None
            return Trial(rule.cell.vector(x), index, 0, sample, elsewhere)
    return None


def _calls_near_trial(rule: Rule, trial: Trial, when: str | None) -> Iterator[tuple[Sample, int]]:
    """Calls that may show what `trial` did under the condition `when`, each with the index of x.

    First come copies of x alone, then x among its neighbours, and then the trial's own call.
    """
    sample, index = trial.sample, trial.at
    element = {name: array.ravel()[[index]] for name, array in sample.tensors.items()}
    if when == "upstream":
        yield _unpadded(rule, **element), 0
    shape = sample.first.shape
    copies = {name: np.resize(array, shape) for name, array in element.items()}
    yield replace(sample, tensors=copies), index
    if len(shape) == 1 and not sample.layouts:
        for length in _WINDOWS:
            start = index - index % length
            window = {name: array[start : start + length] for name, array in sample.tensors.items()}
            yield _unpadded(rule, **window), index - start
    yield sample, index


def _calls_with_input(plan: Plan, rule: Rule, x: Array) -> Iterator[tuple[Sample, int]]:
    """Plain calls that hold the one packed input `x`, each with its index.

    First come copies of x alone, and then x among its neighbours in the run's samples.
    """
    for length in _LENGTHS:
        yield _unpadded(rule, np.resize(x, length)), 0
    for expected in plan.expected(rule, []):
        batch = expected.sample.first
        occurrences = np.flatnonzero(batch.view(rule.fmt.unsigned) == x.view(rule.fmt.unsigned))
        for index in occurrences[:_MAX_OCCURRENCES].tolist():
            for length in _WINDOWS:
                start = index - index % length
                yield _unpadded(rule, padded(batch)[start : start + length]), index - start


def _unpadded(rule: Rule, x: Array, dy: Array | None = None) -> Sample:
    """A vector that is run in one call of just its own length."""
    return replace(rule.cell.vector(x, dy), padded=False, cuts=())


def _script(spec: Spec, rule: Rule, trial: Trial, result: Result) -> Script:
    """The code that makes the trial's call: the backend's own, or else one through parity."""
    backend, call = spec.backend, rule.cell.call(trial.base)
    call = replace(call, prepared=backend.prepare(call))
    layout = trial.sample.layout(trial.sample.lead)
    if backend.scripts_tensor_ops or not call.inputs:
        script = backend.script(call, spec.options, layout, result.provenance)
        if script:
            return script
    return Script(
        _THROUGH_PARITY.format(
            module=backend.__module__,
            name=backend.__name__,
            options=dict(spec.options),
            call=call.fields,
            inputs=rule.cell.op.inputs,
            stored=rule.fmt.dtype.name,
        )
    )


def _accepted(rule: Rule, finding: Finding, trial: Trial) -> tuple[float, float]:
    """The lowest and the highest output with which the reproducer passes."""
    if finding.shrunk:
        return finding.shrunk.accepted
    if trial.elsewhere is not None:
        return trial.elsewhere, trial.elsewhere
    expected = _expect(rule, trial.base)
    fmt, (low, high) = rule.out, accepted(expected, trial.source)
    is_finite = np.isfinite([low, high]).all()
    if is_finite and trial.base.is_vector and rule.direction != "forward" and trial.sample.size:
        # The bounds are those for dy = 1, so they are scaled by the dy of this call.
        dy = float(fmt.unpack(trial.sample.tensors["dy"]).flat[trial.at])
        with np.errstate(all="ignore"):
            ends = np.sort(fmt.round([low * dy, high * dy]))
            rounds = dy != 1 and np.isfinite(ends).all() and not rule.is_exact
            low, high = fmt.step(ends, [-1, 1]) if rounds else ends
    return float(low), float(high)
