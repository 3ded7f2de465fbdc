"""The commands that grade."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from ..planning.project import Project, find_project
from . import options as o
from .app import app, paths_in_use, plan_options
from .output import Output


def _grading_command(name: str, summary: str, metavar: str) -> None:
    """`compare` and `check` differ only in the question that they ask."""

    @app.command(name, help=summary)
    def command(
        context: typer.Context,
        backends: Annotated[list[str] | None, typer.Argument(metavar=metavar)] = None,
        activation: o.Activations = None,
        dtype: o.Types = None,
        direction: o.Direction = None,
        inputs: o.Inputs = None,
        conditions: o.Conditions = None,
        fail_on: o.FailOn = None,
        baseline: o.Baseline = None,
        save_baseline: o.SaveBaseline = None,
        strict: o.Strict = None,
        repro: o.Repro = None,
        ulps: o.Ulps = None,
        rtol: o.Rtol = None,
        atol: o.Atol = None,
        timeout: o.Timeout = None,
        json: o.Json = None,
        html: o.Html = None,
        everything: o.Everything = False,
    ) -> None:
        from .. import api
        from ..planning.matrix import project_plan

        names, given = backends or [], plan_options(context)
        project = find_project(Path.cwd()) if name == "check" else None
        output = Output(json, {"html": html}, *paths_in_use(given, names, project))
        if name == "compare":
            if len(names) != 2:
                raise UsageError(f"compare takes two backends, not {len(names)}")
            results = api.compare(names[0], names[1], activation, **given)
        elif project and set(names) <= project.kernels.keys():
            results = project_plan(project, names, activation or (), **given).check()
        else:
            results = api.check(names, activation, **given)
        output.write(results, "terminal", everything)
        raise typer.Exit(results.exit_status)


_grading_command("compare", "Find where two backends differ, and which is at fault.", "A B")
_grading_command(
    "check", "Grade backends against the truth; by default those of [tool.parity].", "[BACKEND...]"
)


@app.command()
def sweep(
    context: typer.Context,
    backends: Annotated[list[str], typer.Argument(metavar="BACKEND...")],
    activation: o.Activations = None,
    dtype: o.Types = None,
    direction: o.Direction = None,
    limits: Annotated[
        str | None,
        typer.Option("--range", metavar="LOW:HIGH", help="Only these inputs, both ends included."),
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep a checkpoint, and go on from it.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", metavar="N", help="Use N cores. [default: all]")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    fail_on: o.FailOn = None,
    baseline: o.Baseline = None,
    save_baseline: o.SaveBaseline = None,
    strict: o.Strict = None,
    repro: o.Repro = None,
    ulps: o.Ulps = None,
    rtol: o.Rtol = None,
    atol: o.Atol = None,
    timeout: o.Timeout = None,
    json: o.Json = None,
    html: o.Html = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the results as a Markdown table.")
    ] = None,
    everything: o.Everything = False,
) -> None:
    """Grade every input: all 2^32 of float32. float64 is sampled."""
    from .. import api

    given = plan_options(context)
    kept = paths_in_use(given, backends)
    if resume and resume.resolve() in map(Path.resolve, kept):
        raise UsageError(f"{resume} cannot be both the checkpoint and a baseline or kernel")
    output = Output(json, {"html": html, "table": table}, resume, *kept)
    given |= {"range": limits, "resume": resume, "jobs": jobs, "scheduler": scheduler}
    try:
        results = api.sweep(backends, activation, progress=True, **given)
    except KeyboardInterrupt:
        advice = "repeat the command to go on" if resume else "--resume FILE would keep the work"
        print(f"parity: interrupted; {advice}", file=sys.stderr, flush=True)
        os._exit(130)  # The workers are gone, but a thread that numba is compiling in cannot stop.
    output.write(results, "terminal", everything)
    raise typer.Exit(results.exit_status)


@app.command()
def report(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    backend: Annotated[
        list[str] | None,
        typer.Option("-b", "--backend", metavar="BACKEND", help="Run this one. Repeatable."),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="BACKEND", help="Fail if this one is absent. Repeatable."),
    ] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="RESULTS", help="Render these; run nothing.")
    ] = None,
    previous: Annotated[
        Path | None,
        typer.Option(metavar="RESULTS", help="Say what changed since these. [default: DIR's own]"),
    ] = None,
    timings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="pytest-benchmark's JSON, for ns/element.")
    ] = None,
    activation: o.Activations = None,
    dtype: o.Types = None,
    direction: o.Direction = None,
    inputs: o.Inputs = None,
    conditions: o.Conditions = None,
    fail_on: o.FailOn = None,
    baseline: o.Baseline = None,
    save_baseline: o.SaveBaseline = None,
    strict: o.Strict = None,
    repro: o.Repro = None,
    ulps: o.Ulps = None,
    rtol: o.Rtol = None,
    atol: o.Atol = None,
    timeout: o.Timeout = None,
    json: o.Json = None,
) -> None:
    """Run every backend that is present; write a page, JSON, JUnit and Markdown."""
    from ..planning.matrix import project_plan
    from .report import read_results, write_report

    given = plan_options(context)
    if saved:
        if given or backend or require or activation:
            raise UsageError(
                "--from renders results as they were graded, so it takes no run's options"
            )
        old = read_results(saved)
        results = write_report(out, lambda: old, previous, timings, json, fresh=False)
    else:
        project = find_project(Path.cwd()) or Project()
        plan = project_plan(project, backend or (), activation or (), require or (), **given)
        timings = timings or project.timings
        in_use = paths_in_use(given, backend or [], project)
        results = write_report(
            out, lambda: plan.check("report"), previous, timings, json, *in_use, fresh=True
        )
    raise typer.Exit(results.exit_status)


@app.command()
def model(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    inputs: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The model's inputs by name, or a folder of such files."),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option("-b", "--backend", metavar="BACKEND", help="Repeatable. [default: ort]"),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Run N rows of the first axis at a time.")
    ] = None,
    activation: o.Activations = None,
    fail_on: o.FailOn = None,
    baseline: o.Baseline = None,
    save_baseline: o.SaveBaseline = None,
    strict: o.Strict = None,
    ulps: o.Ulps = None,
    rtol: o.Rtol = None,
    atol: o.Atol = None,
    timeout: o.Timeout = None,
    json: o.Json = None,
    html: o.Html = None,
    everything: o.Everything = False,
) -> None:
    """Does it matter for my model? Grade the values that reach its activations."""
    from .. import api

    given, names = plan_options(context), backend or []
    output = Output(json, {"html": html}, file, *paths_in_use(given, names))
    results = api.audit(file, names, activation, batch_size=batch_size, progress=True, **given)
    output.write(results, "terminal", everything)
    raise typer.Exit(results.exit_status)


@app.command("eval")
def evaluate(
    context: typer.Context,
    activation: Annotated[str, typer.Argument(metavar="ACTIVATION")],
    numbers: Annotated[list[str], typer.Argument(metavar="X...")],
    backend: Annotated[
        list[str] | None,
        typer.Option("-b", "--backend", metavar="BACKEND", help="Repeatable. [default: numpy]"),
    ] = None,
    dtype: o.Types = None,
    direction: o.Direction = "forward",
    length: Annotated[
        int, typer.Option(metavar="N", help="Run N copies of each x, and show the worst.")
    ] = 256,
    fail_on: o.FailOn = None,
    ulps: o.Ulps = None,
    rtol: o.Rtol = None,
    atol: o.Atol = None,
    timeout: o.Timeout = None,
    json: o.Json = None,
) -> None:
    """Grade single inputs, such as -20 1e-8 -inf 0x1p-3."""
    from .. import api

    output = Output(json, {}, *paths_in_use({}, backend or []))
    results = api.evaluate(activation, numbers, backend or (), length, **plan_options(context))
    output.write(results, "terminal")
    raise typer.Exit(results.exit_status)
