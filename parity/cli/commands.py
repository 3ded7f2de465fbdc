"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError, unknown
from ..project import Project, find_project
from . import options as o
from .output import Output

app = typer.Typer(
    help="Grade activation functions against certified true values.\n\n"
    "A backend is a name from `parity list` (onednn, onednn:isa=avx2) or file.py:function.\n\n"
    "Exit status: 0 passed, 1 failed, 2 the question could not be answered.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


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
        from ..matrix import project_plan

        names, given = backends or [], _plan_options(context)
        project = find_project(Path.cwd()) if name == "check" else None
        output = Output(json, {"html": html}, *_paths_in_use(given, project))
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

    given = _plan_options(context)
    kept = _paths_in_use(given, None)
    if resume and resume.resolve() in map(Path.resolve, kept):
        raise UsageError(f"{resume} cannot be both the checkpoint and a baseline")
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
    from ..matrix import project_plan
    from .report import read_results, write_report

    given = _plan_options(context)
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
        in_use = _paths_in_use(given, project)
        results = write_report(
            out, lambda: plan.check("report"), previous, timings, json, *in_use, fresh=True
        )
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

    output = Output(json, {})
    results = api.evaluate(activation, numbers, backend or (), length, **_plan_options(context))
    output.write(results, "terminal")
    raise typer.Exit(results.exit_status)


@app.command("list")
def list_kernels(
    backends: Annotated[list[str] | None, typer.Argument(metavar="[BACKEND...]")] = None,
    activation: o.Activations = None,
    json: o.Json = None,
) -> None:
    """List the activations, the backends, and which kernels each has on this machine."""
    from ..inventory import take_inventory

    output = Output(json, {})
    inventory = take_inventory(backends or (), activation or ())
    output.write(inventory, "inventory-terminal", json="inventory-json")


@app.command()
def setup(backend: Annotated[str, typer.Argument(metavar="BACKEND")]) -> None:
    """Fetch what a backend needs beyond pip's packages, without root."""
    from ..backend import Absent
    from ..running.spec import backends, catalogued

    if backend not in catalogued():
        raise unknown("backend", backend, catalogued())
    try:
        folder = backends()[backend].set_up()
    except Absent as error:
        raise UsageError(f"{backend} was not set up: {error}") from None
    print(f"{backend} is set up in {folder}" if folder else f"{backend} needs no set-up")


def _paths_in_use(given: dict[str, Any], project: Project | None) -> list[Path]:
    """The files that a run reads or keeps, which no output may replace."""
    paths = [given.get(name) for name in ("inputs", "baseline", "save_baseline")]
    paths += [project.file, project.options.get("baseline")] if project else []
    return [Path(path) for path in paths if path]


def _plan_options(context: typer.Context) -> dict[str, Any]:
    """The options that the user gave, of those that a Plan takes."""
    from ..plan import Options

    given = {name: context.params.get(name) for name in Options.__annotations__}
    return {name: value for name, value in given.items() if value not in (None, (), [])}
