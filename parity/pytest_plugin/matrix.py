"""The tests that the plug-in adds: one for each backend, activation, type and direction.

A kernel with a reference has one test for all its cells. Only the running reference can say which
those are, and nothing is to run for a test that is not selected.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import pytest

from parity.backend import Failed
from parity.commands import timing
from parity.core import registry
from parity.core.cell import Cell
from parity.core.outcome import UNSUPPORTED
from parity.core.results import Result, Results
from parity.core.rule import Rule
from parity.engine import jobs
from parity.engine.run import check, check_cell, end_spent
from parity.engine.session import Session, tried
from parity.errors import UsageError
from parity.io.project import Project
from parity.tasks.coverage import as_required, stand_ins
from parity.tasks.matrix import Matrix, read_matrix
from parity.tasks.plan import Plan
from parity.tasks.spec import Spec
from parity.tasks.task import Task

from . import PROJECT

Grader = Callable[[Spec, Rule], Result | UsageError]
"""Gives a backend's result on a cell, or the error that the cell's test is to fail with."""

_MATRIX = pytest.StashKey[Matrix]()
_PLAN = pytest.StashKey[Plan]()
_TIMED_ROUNDS = 5


@contextmanager
def _failing_on_misuse(config: pytest.Config) -> Iterator[Project]:
    """Yields the project. A mistake in its table fails the test, or the collection, by name."""
    project = config.stash[PROJECT]
    assert project is not None
    try:
        yield project
    except UsageError as error:
        raise pytest.fail.Exception(f"{project.file}: {error}", pytrace=False) from None


def _matrix(config: pytest.Config) -> Matrix:
    """The project's table, which is read once for a run of pytest."""
    if _MATRIX not in config.stash:
        backends = config.option.parity_backend or ()
        required = [*(config.option.parity_require or ()), *backends]
        with _failing_on_misuse(config) as project:
            config.stash[_MATRIX] = read_matrix(project, backends, (), required)
    return config.stash[_MATRIX]


def _is_fused(spec: Spec) -> bool:
    return "reference" in (spec.entry_options or ())


def _plan(config: pytest.Config) -> Plan:
    """The plan of the backends that are graded on ops, which is made once for a run of pytest."""
    if _PLAN not in config.stash:
        matrix = _matrix(config)
        with _failing_on_misuse(config):
            config.stash[_PLAN] = matrix.plan([s for s in matrix.specs if not _is_fused(s)])
            config.stash[_PLAN].vary_params()
    return config.stash[_PLAN]


def names_of_tests(config: pytest.Config) -> list[str]:
    """The functions of this module that have cases. Timings have them only on request."""
    specs = _matrix(config).specs
    names = ["test_fused"] if any(map(_is_fused, specs)) else []
    if not all(map(_is_fused, specs)):
        names.append("test_cell")
        if "parity_speed" in config.option.markexpr:
            names.append("test_speed")
    return names


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes a test of each backend on each of its cells, or of each fused kernel."""
    if metafunc.function is test_fused:
        kernels = dict(_fused_kernels(_matrix(metafunc.config)))
        metafunc.parametrize("spec", kernels.values(), ids=list(kernels))
        return
    plan = _plan(metafunc.config)
    # The tests of one cell stand together, so that the backends share its truth.
    cells = [(task.spec, rule) for rule in plan.rules for task in plan.tasks if task.serves(rule)]
    ids = ["-".join([spec.text, *str(rule.key).split()]) for spec, rule in cells]
    metafunc.parametrize(("spec", "rule"), cells, ids=ids)


def _fused_kernels(matrix: Matrix) -> Iterator[tuple[str, Spec]]:
    """Each fused kernel with its test's id: once, or once in each dtype that its entry names."""
    for spec in filter(_is_fused, matrix.specs):
        options = dict(spec.entry_options or {})
        if not options.get("dtype"):
            yield spec.text, spec
        for dtype in options.get("dtype", ()):
            yield f"{spec.text}-{dtype}", replace(spec, entry_options=options | {"dtype": (dtype,)})


class _Sessions(ExitStack):
    """The backends' workers. Each starts on first use, and serves all its cells."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._sessions: dict[str, Session] = {}
        self.callback(plan.close)

    def of(self, spec: Spec) -> Session:
        """The session of this backend alone."""
        if spec.text not in self._sessions:
            self._sessions[spec.text] = self.enter_context(Session([spec], self._plan.timeout))
        return self._sessions[spec.text]

    def has_kernel(self, spec: Spec, cell: Cell) -> bool:
        """Whether the backend answers one small call of this cell."""
        return not tried(spec, self.of(spec).runners[0], cell).status

    def graded(self, spec: Spec, rule: Rule) -> Result | UsageError:
        """Grades one cell."""
        started = [pair for session in self._sessions.values() for pair in session.started]
        end_spent(self._plan, started, rule)
        try:
            return check_cell(self._plan, self.of(spec).started, rule)[0]
        except UsageError as error:
            return error


@pytest.fixture(scope="module")
def parity_sessions(pytestconfig: pytest.Config) -> Iterator[_Sessions]:
    with _Sessions(_plan(pytestconfig)) as sessions:
        yield sessions


@pytest.fixture(scope="module")
def parity_graded(parity_sessions: _Sessions, request: pytest.FixtureRequest) -> Iterator[Grader]:
    """Grades the selected cells ahead of their tests on all cores, unless pytest-xdist has them."""
    plan = _plan(request.config)
    job_count = plan.allowed_jobs(request.config.option.parity_jobs or jobs.cores())
    if job_count == 1 or hasattr(request.config, "workerinput"):
        yield parity_sessions.graded
        return
    selected = _selected_cells(request.session)

    def grade_cell(rule: Rule) -> list[Result | UsageError]:
        return [job_sessions.graded(spec, rule) for spec in selected[rule]]

    with (
        _Sessions(plan) as job_sessions,
        jobs.mapped(grade_cell, list(selected), job_count) as results,
    ):
        ahead = zip(selected, results, strict=True)
        ready: dict[tuple[str, Rule], Result | UsageError] = {}

        def graded(spec: Spec, rule: Rule) -> Result | UsageError:
            if (spec.text, rule) not in ready:
                for done_rule, done_results in ahead:
                    keys = [(other.text, done_rule) for other in selected[done_rule]]
                    ready.update(zip(keys, done_results, strict=True))
                    if (spec.text, rule) in ready:
                        break
            return ready.pop((spec.text, rule), None) or parity_sessions.graded(spec, rule)

        yield graded


def _selected_cells(session: pytest.Session) -> dict[Rule, list[Spec]]:
    """The cells whose tests pytest is going to run, each with its backends."""
    selected = defaultdict[Rule, list[Spec]](list)
    for item in session.items:
        if isinstance(item, pytest.Function) and item.function is test_cell:
            params: Any = item.callspec.params
            selected[params["rule"]].append(params["spec"])
    return selected


@pytest.mark.parity
def test_cell(
    parity_graded: Grader,
    parity_sessions: _Sessions,
    spec: Spec,
    rule: Rule,
    pytestconfig: pytest.Config,
) -> None:
    plan, result = _plan(pytestconfig), parity_graded(spec, rule)
    task = plan.task_of(spec)
    if isinstance(result, UsageError):
        pytest.fail(str(result), pytrace=False)
    if task.lacks_varied_param(result):
        pytest.skip(result.reason)
    results = plan.results("check", results=(result,))
    (result,) = results.results
    # These results hold one cell, so whatever depends on the backend's others is settled here.
    if result.required and rule.key not in task.owed and _has_stand_in(task, rule, parity_sessions):
        result = replace(result, required=False)
    premise = task.implied.get(rule.key)
    if result.status == UNSUPPORTED and premise and parity_sessions.has_kernel(spec, premise):
        result = as_required(result)
        results = results.with_results([result])
    outcome = results.outcome(result)
    if outcome in ("failed", "error"):
        pytest.fail(registry.load("reports", "terminal")(results), pytrace=False)
    if outcome == "skipped":
        pytest.skip(f"{spec.text} is {result.status}: {result.reason}")
    _xfail_if_known(results)


@pytest.mark.parity
def test_fused(spec: Spec, pytestconfig: pytest.Config) -> None:
    with _failing_on_misuse(pytestconfig), closing(_matrix(pytestconfig).plan([spec])) as plan:
        results = plan.results("check", results=tuple(check(plan)))
    if not results.passed:
        pytest.fail(registry.load("reports", "terminal")(results), pytrace=False)
    _xfail_if_known(results)


def _xfail_if_known(results: Results) -> None:
    """Makes a passing test an expected failure, if it has findings that are not tolerated."""
    if results.found:
        reasons = (f"{f.grade}: {f.reason or f.worst.remark}" for f in results.findings)
        raise pytest.xfail.Exception("; ".join(dict.fromkeys(reasons)), pytrace=False)


def _has_stand_in(task: Task, rule: Rule, sessions: _Sessions) -> bool:
    """Whether the backend has another cell that excuses the lack of this one.

    The others are tried here, since their own tests may not have been selected.
    """
    cells = {other.key: other.cell for other in task.rules if not other.gap}
    keys = stand_ins(task.spec, rule.key, cells) or ()
    return any(sessions.has_kernel(task.spec, cells[key]) for key in keys)


@pytest.mark.parity_speed
def test_speed(
    parity_sessions: _Sessions, spec: Spec, rule: Rule, request: pytest.FixtureRequest
) -> None:
    if not request.config.pluginmanager.hasplugin("benchmark"):
        pytest.skip("timing needs pytest-benchmark: pip install pytest-benchmark")
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("pytest-benchmark takes no timings under pytest-xdist")
    if not rule.cell.op.elementwise:
        pytest.skip(f"{spec.text}: only element-wise kernels are timed")
    timer = timing.timer(parity_sessions.of(spec).runners[0], rule.cell)
    if isinstance(timer, str):  # Timings never gate.
        pytest.skip(f"{spec.text}: {timer}")
    run, elements = timer
    benchmark = request.getfixturevalue("benchmark")
    benchmark.group = str(rule.key)
    benchmark.extra_info["parity"] = {"backend": spec.text, **vars(rule.key), "elements": elements}
    try:
        benchmark.pedantic(run, rounds=_TIMED_ROUNDS)
    except Failed as error:
        pytest.skip(f"{spec.text}: {error}")
