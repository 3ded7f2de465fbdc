"""`pytest -m parity`: every backend on every cell, against the committed baseline."""

from contextlib import ExitStack
from importlib import resources

import pytest

from parity import Results
from parity.floats import TYPES
from parity.plan import Plan
from parity.running.spec import catalogued
from parity_reports.terminal import render

BASELINE = resources.files("parity_cases") / "baseline.txt"
RULES = Plan(["numpy"], None, dtype=list(TYPES)).rules


@pytest.fixture(scope="module")
def run():
    """Grades one cell. A backend's worker starts on first use, and serves all its cells."""
    started = {}
    with ExitStack() as stack:

        def run(backend, rule):
            if backend not in started:
                plan = Plan([backend], None, baseline=BASELINE)
                started[backend] = plan, stack.enter_context(plan.session())
            plan, session = started[backend]
            return plan.conclude("check", results=session.check(rule, plan.inputs(rule)))

        yield run


@pytest.mark.parity
@pytest.mark.parametrize(
    ("backend", "rule"),
    [
        pytest.param(backend, rule, id="-".join([backend, *str(rule.cell).split()]))
        for rule in RULES  # outermost, so that backends share one cell's truth
        for backend in catalogued()
    ],
)
def test_cell(backend, rule, run, need):
    need(backend)
    results: Results = run(backend, rule)
    (result,) = results.results
    if result.status == "unsupported" and not result.lost:
        pytest.skip(f"unsupported: {result.reason}")
    if not results.passed:
        pytest.fail(render(results), pytrace=False)
    if result.findings:
        pytest.xfail("; ".join(dict.fromkeys(f"{f.grade}: {f.reason}" for f in result.findings)))
