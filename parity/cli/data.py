"""The commands that make, join and look at files."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from .. import files
from ..errors import UsageError
from . import options as o
from .app import app, paths_in_use, plan_options
from .output import Output


@app.command()
def inputs(
    out: Annotated[
        Path,
        typer.Option("-o", "--out", metavar="FILE", help=".npy, .bin, .txt or .csv; - is stdout."),
    ],
    activation: o.Activations = None,
    dtype: o.Type = None,
) -> None:
    """Export the golden inputs, for a program in any language to run."""
    import numpy as np

    from .. import registry
    from ..floats import float_type
    from ..tensors.writing import encoded

    if len(dtype or ()) > 1:
        raise UsageError("a file holds one type: give one -d")
    ftype, golden = float_type((dtype or ["float32"])[0]), registry.load("inputs", "golden")
    cases = list(map(registry.find_case, activation or registry.elementwise()))
    for case in (case for case in cases if not case.activation.is_elementwise):
        raise UsageError(
            f"{case.name} is graded on cases of many shapes, which no one file holds: "
            "make a tensor of your own, and pass it with --inputs"
        )
    sets = [golden(case, ftype) for case in cases]
    values = sets[0]
    if len(sets) > 1:
        values = np.unique(np.concatenate(sets).view(ftype.unsigned)).view(ftype.dtype)
        values = values[np.argsort(ftype.unpack(values), kind="stable")]
    data, form = encoded(values, ftype, out)
    if str(out) == "-":
        return Output.show(data.decode())
    files.require_writable(out)
    with files.replacing(out) as file:
        file.write(data)
    Output.show(f"wrote {values.size:,} {ftype.name} inputs to {out}: {form}\n")


@app.command()
def record(
    context: typer.Context,
    backend: Annotated[str, typer.Argument(metavar="BACKEND")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The recording.")],
    activation: o.Activations = None,
    dtype: o.Types = None,
    direction: o.Direction = None,
    inputs: o.Inputs = None,
    timeout: o.Timeout = None,
) -> None:
    """Save a backend's outputs. The file then stands wherever a backend does."""
    from ..planning.plan import Plan
    from ..questions.record import record
    from ..results import ERROR

    given = plan_options(context)
    Output(None, {"recording": out}, *paths_in_use(given, [backend]))
    plan = Plan([backend], activation, **given)
    outcomes = record(plan, out)
    counts = Counter(outcome.status or "recorded" for outcome in outcomes.values())
    ran = dict.fromkeys(o.provenance.in_brief for o in outcomes.values() if not o.status)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    lines = [
        f"wrote {out}: {tally}; ran {'; '.join(ran)}",
        *(f"note  {r}" for r in plan.sources.remarks(outcomes)),
    ]
    Output.show("\n".join(lines) + "\n")
    for cell, outcome in outcomes.items():
        if outcome.status == ERROR:
            print(f"parity: {cell}: {outcome.reason}", file=sys.stderr)
    raise typer.Exit(2 * bool(counts[ERROR]))


@app.command()
def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE")],
    dtype: o.Type = None,
    json: o.Json = None,
) -> None:
    """Look at a dumped tensor: its range, a histogram, and where its NaNs and zeros are."""
    from ..floats import FLOAT32, float_type
    from ..tensors import Address, read_tensors
    from ..tensors.census import Inspection, census

    address, ftype = Address.of(file), float_type(dtype[-1]) if dtype else None
    output = Output(json, {}, address.path)
    tensors, remarks = read_tensors(address, ftype or FLOAT32)
    counted = [census(tensor, ftype.smallest_normal if ftype else None) for tensor in tensors]
    inspection = Inspection(str(address.path), counted, remarks)
    output.write(inspection, "inspection-terminal", json="inspection-json")


@app.command()
def merge(
    results: Annotated[list[Path], typer.Argument(metavar="RESULTS...")],
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="Write a report; or JSON, to a FILE.json."),
    ] = None,
    json: o.Json = None,
    html: o.Html = None,
    everything: o.Everything = False,
) -> None:
    """Join results from several machines: JSON files, or the folders of reports."""
    from ..history.merging import merged
    from .report import FILES, read_results, write_report

    paths = [path / FILES["json"] if path.is_dir() else path for path in results]
    paths = list({path.resolve(): path for path in paths}.values())
    names = [p.resolve().parent.name if p.name == FILES["json"] else p.stem for p in paths]
    if len(set(names)) < len(names):
        names = list(map(str, paths))
    joined = merged({name: read_results(path) for name, path in zip(names, paths, strict=True)})
    if out and out.suffix == ".json" and not json:
        out, json = None, str(out)
    if out and html:
        raise UsageError(f"--out writes the page too, as {out / FILES['html']}: drop --html")
    if out:
        write_report(out, lambda: joined, None, None, json, *paths, fresh=False)
    else:
        Output(json, {"html": html}, *paths).write(joined, "terminal", everything)
    raise typer.Exit(joined.exit_status)
