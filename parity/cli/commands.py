"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import files
from ..errors import UsageError, unknown
from . import options as o

if TYPE_CHECKING:
    from ..results import Results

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
        backends: Annotated[list[str], typer.Argument(metavar=metavar)],
        activation: o.Activations = None,
        dtype: o.Types = None,
        direction: o.Direction = None,
        inputs: o.Inputs = None,
        fail_on: o.FailOn = "imprecise",
        baseline: o.Baseline = None,
        save_baseline: o.SaveBaseline = None,
        ulps: o.Ulps = None,
        rtol: o.Rtol = None,
        atol: o.Atol = None,
        timeout: o.Timeout = 60,
        json: o.Json = None,
        everything: o.Everything = False,
    ) -> None:
        from .. import api

        if name == "compare" and len(backends) != 2:
            raise UsageError(f"compare takes two backends, not {len(backends)}")
        _require_distinct(json, inputs, baseline, save_baseline)
        given: dict[str, Any] = {"dtype": dtype, "direction": direction, "inputs": inputs}
        given |= {"fail_on": fail_on, "baseline": baseline, "save_baseline": save_baseline}
        given |= {"ulps": ulps, "rtol": rtol, "atol": atol, "timeout": timeout}
        if name == "compare":
            first, second = backends
            _answer(lambda: api.compare(first, second, activation, **given), json, everything)
        else:
            _answer(lambda: api.check(backends, activation, **given), json, everything)


_grading_command("compare", "Find where two backends differ, and which is at fault.", "A B")
_grading_command("check", "Grade backends against the truth.", "BACKEND...")


@app.command("eval")
def evaluate(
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
    fail_on: o.FailOn = "imprecise",
    ulps: o.Ulps = None,
    rtol: o.Rtol = None,
    atol: o.Atol = None,
    timeout: o.Timeout = 60,
    json: o.Json = None,
) -> None:
    """Grade single inputs, such as -20 1e-8 -inf 0x1p-3."""
    from .. import api

    given: dict[str, Any] = {"dtype": dtype, "direction": direction, "fail_on": fail_on}
    given |= {"ulps": ulps, "rtol": rtol, "atol": atol, "timeout": timeout}
    _answer(lambda: api.evaluate(activation, numbers, backend or (), length, **given), json)


@app.command("list")
def list_kernels(
    backends: Annotated[list[str] | None, typer.Argument(metavar="[BACKEND...]")] = None,
    activation: o.Activations = None,
    json: o.Json = None,
) -> None:
    """List the activations, the backends, and which kernels each has on this machine."""
    from .. import registry
    from ..inventory import take_inventory

    _require_writable(json)
    inventory = take_inventory(backends or (), activation or ())
    _write(json, lambda form: registry.load("reports", f"inventory-{form}")(inventory))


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


def _answer(ask: Callable[[], "Results"], json: str | None, everything: bool = False) -> None:
    from .. import registry

    _require_writable(json)
    results = ask()
    arguments = {"terminal": (results, everything), "json": (results,)}
    _write(json, lambda form: registry.load("reports", form)(*arguments[form]))
    raise typer.Exit(results.exit_status)


def _require_writable(json: str | None) -> None:
    if json is not None and json != "-":
        files.require_writable(Path(json))


def _require_distinct(json: str | None, *kept: Path | None) -> None:
    if json and any(path and path.resolve() == Path(json).resolve() for path in kept):
        raise UsageError(f"--json would overwrite {json}, which this run also uses")


def _write(json: str | None, render: Callable[[str], str]) -> None:
    if json is not None and json != "-":
        files.write_text(Path(json), render("json") + "\n")
    text = render("json" if json == "-" else "terminal") + "\n"
    try:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; the verdict stands
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
