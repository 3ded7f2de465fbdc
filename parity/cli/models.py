"""The commands that take an ONNX model."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from parity.errors import UsageError

from .app import command, paths_in_use
from .options import BASELINE, CONTRACT, OUTPUTS, shared
from .output import Output

Inputs = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The model's inputs by name, or a folder of such files."),
]
BatchSize = Annotated[
    int | None, typer.Option(metavar="N", help="Run N rows of the first axis at a time.")
]


@command()
@shared("backend", "activation", "max_change", *CONTRACT, *BASELINE, "timeout", "jobs", *OUTPUTS)
def model(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    inputs: Inputs = None,
    batch_size: BatchSize = None,
    **given: Any,
) -> None:
    """Grade what reaches a model's activations, and show the effect. By default, on ort."""
    from parity import api

    given |= {"inputs": inputs, "batch_size": batch_size}
    output = Output.of(given, file, *paths_in_use(given, given.get("backend", [])))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to remove its files
    output.conclude(api.audit(file, progress=True, **given))


@command()
@shared("backend", "max_change", "jobs", *OUTPUTS)
def blame(
    files: Annotated[list[Path], typer.Argument(metavar="A.onnx [B.onnx]")],
    inputs: Inputs = None,
    dtype: Annotated[
        str | None,
        typer.Option("-d", "--dtype", metavar="TYPE", help="Will it survive float16 or bfloat16?"),
    ] = None,
    batch_size: BatchSize = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The limit on one run.")] = 600,
    **given: Any,
) -> None:
    """Find the node that makes two runs of a model differ. The first is the reference."""
    from parity import api

    if len(files) > 2:
        raise UsageError(f"blame takes one model or two, not {len(files)}")
    page, everything = given.pop("html", None), given.pop("everything", False)
    in_use = paths_in_use({"inputs": inputs}, [])
    output = Output(given.pop("json", None), {"blame-html": page}, *files, *in_use)
    given |= {"dtype": dtype, "batch_size": batch_size, "timeout": timeout, "steps": bool(page)}
    found = api.blame(files[0], files[1] if files[1:] else None, inputs, progress=True, **given)
    output.write(found, "blame-terminal", everything, json="blame-json")
    raise typer.Exit(found.exit_status)
