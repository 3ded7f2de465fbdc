"""The commands about this machine and its backends."""

from typing import Annotated

import typer

from ..errors import UsageError, unknown
from . import options as o
from .app import app
from .output import Output


@app.command("list")
def list_kernels(
    backends: Annotated[list[str] | None, typer.Argument(metavar="[BACKEND...]")] = None,
    activation: o.Activations = None,
    json: o.Json = None,
) -> None:
    """List the activations, the backends, and which kernels each has on this machine."""
    from ..questions.inventory import take_inventory

    output = Output(json, {})
    inventory = take_inventory(backends or (), activation or ())
    output.write(inventory, "inventory-terminal", json="inventory-json")


@app.command()
def setup(backend: Annotated[str, typer.Argument(metavar="BACKEND")]) -> None:
    """Fetch what a backend needs beyond pip's packages, without root."""
    from ..backend import Absent
    from ..examining.spec import backends, catalogued

    if backend not in catalogued():
        raise unknown("backend", backend, catalogued())
    try:
        folder = backends()[backend].set_up()
    except Absent as error:
        raise UsageError(f"{backend} was not set up: {error}") from None
    print(f"{backend} is set up in {folder}" if folder else f"{backend} needs no set-up")


@app.command()
def doctor(
    backends: Annotated[list[str] | None, typer.Argument(metavar="[BACKEND...]")] = None,
    json: o.Json = None,
) -> None:
    """Say which backends are ready and how to get the others, in a form fit for a bug report."""
    from ..questions.doctor import checkup

    Output(json, {}).write(checkup(backends or []), "doctor-terminal", json="doctor-json")
