"""The options that commands share, each spelled once."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from parity.errors import UsageError

F = TypeVar("F", bound=Callable[..., None])


def _option(kind: Any, *flags: str, metavar: str | None = None, help: str) -> Any:
    """The annotation from which typer makes an option that is None unless it is given."""
    return Annotated[kind | None, Option(*flags, metavar=metavar, help=help)]


_SHARED = {
    "backend": _option(
        list[str], "-b", "--backend", metavar="BACKEND", help="Run this one. Repeatable."
    ),
    "activation": _option(
        list[str],
        "-a",
        "--activation",
        metavar="NAME",
        help="An activation, such as gelu, elu:alpha=0.5 or 'f(x) = x * tanh(x)'. Repeatable. "
        "[default: all]",
    ),
    "dtype": _option(
        list[str],
        "-d",
        "--dtype",
        metavar="TYPE",
        help="float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, or "
        "int8:scale=S,zero=Z (also uint8, int16). Repeatable. [default: float32]",
    ),
    "out_dtype": _option(str, metavar="TYPE", help="The output's type. [default: the input's]"),
    "direction": _option(
        list[str],
        metavar="forward|gradient|second",
        help="Repeatable. [default: forward and gradient]",
    ),
    "frozen": _option(
        list[str], metavar="NAME", help="An input, such as weight, that needs no gradient."
    ),
    "inputs": _option(
        str,
        metavar="FILE",
        help="Your own inputs: .npy, .npz, .safetensors, .bin, CSV or text. With --reference, "
        "also k.py:example.",
    ),
    "reference": _option(
        str,
        metavar="FILE.py:NAME",
        help="Grade against this PyTorch function or module, in place of -a.",
    ),
    "hold": _option(
        list[str],
        metavar="NAME[=LOW:HIGH]",
        help="Keep this input, size or number of the example as it is, or within a range; `sizes` "
        "keeps every size. Repeatable.",
    ),
    "quick": _option(
        bool,
        "--quick/--no-quick",
        help="With --reference, make a few calls of every kind. [default: only under Triton's "
        "interpreter]",
    ),
    "conditions": _option(
        bool,
        "--conditions/--no-conditions",
        help="Also try other lengths, layouts, threads and dy. [default: on]",
    ),
    "large": _option(
        bool, "--large", help="Add one call past 2^31 elements. It needs 9 GB or more."
    ),
    "jobs": _option(int, "-j", "--jobs", metavar="N", help="Use N cores. [default: all]"),
    "fail_on": _option(
        str,
        metavar="minor|imprecise|wrong|serious",
        help="What fails. minor, the default, is all that is worse than the usual formula.",
    ),
    "max_change": _option(
        str, metavar="R", help="Fail if an output moves by over R times its scale."
    ),
    "range": _option(str, metavar="LOW:HIGH", help="Only these inputs, both ends included."),
    "max_ulp": _option(str, metavar="N", help="Allow N ULP of the truth, and no more."),
    "ignore_below": _option(str, metavar="A", help="Also pass any absolute error up to A."),
    "as_good_as": _option(
        str,
        metavar="TYPE",
        help="Allow what rounding the input and each step to TYPE does. With --reference, that may "
        "be tf32.",
    ),
    "assume": _option(
        list[str],
        metavar="finite|dense|scratch=NAME",
        help="With --reference: the kernel gets no infinity or NaN, gets contiguous tensors, or "
        "may overwrite that input. Repeatable.",
    ),
    "contract": _option(
        str, metavar="NAME", help="A published rule: tosa, opencl, webnn, xnnpack or torch."
    ),
    "ulps": _option(
        str, "-B", "--ulps", metavar="B", help="Allow what moving x by B floats does. [default: 4]"
    ),
    "rtol": _option(str, metavar="R", help="Allow atol + rtol * |truth| instead."),
    "atol": _option(str, metavar="A", help="See --rtol."),
    "baseline": _option(
        Path, metavar="FILE", help="Fail only on what is NEW or WORSE than in this file."
    ),
    "save_baseline": _option(
        Path, metavar="FILE", help="Accept this run's findings into this file."
    ),
    "strict": _option(bool, "--strict/--no-strict", help="Fail on a baseline's FIXED entries too."),
    "repro": _option(Path, metavar="DIR", help="Write a script and a bug report for each finding."),
    "timeout": _option(
        float, metavar="SECONDS", help="After so long, a call has hung. [default: 60]"
    ),
    "json": _option(str, "--json", metavar="FILE", help="Write JSON; - puts it alone on stdout."),
    "html": _option(Path, metavar="FILE", help="Write the report's page."),
    "everything": _option(bool, "--all", help="Print every finding and every result."),
}

CELLS = ("activation", "dtype", "out_dtype", "direction", "frozen")
INPUTS = ("inputs", "reference", "hold", "assume", "quick")
TOLERANCES = ("max_ulp", "ignore_below", "as_good_as", "contract", "ulps", "rtol", "atol")
CONTRACT = ("fail_on", "range", *TOLERANCES)
BASELINE = ("baseline", "save_baseline", "strict")
OUTPUTS = ("json", "html", "everything")

Backends = Annotated[list[str] | None, Argument(metavar="[BACKEND...]")]
OneType = Annotated[
    list[str] | None,
    Option("-d", "--dtype", metavar="TYPE", help="The type of the values. [default: float32]"),
]


def one_type(dtypes: list[str] | None) -> str | None:
    """The one value of a `OneType` option, if it was given."""
    if not dtypes:
        return None
    if len(dtypes) > 1:
        raise UsageError("a file holds one type: give one -d")
    return dtypes[0]


def shared(*names: str) -> Callable[[F], F]:
    """Gives a command these options. Those that the user sets arrive in its `**options`.

    typer reads a command's options from its signature, so the wrapper gets one that has them all.
    """

    def extended(command: F) -> F:
        declared = inspect.signature(command).parameters.values()
        parameters = [p for p in declared if p.kind != p.VAR_KEYWORD]
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters += [keyword(name, annotation=_SHARED[name]) for name in names]

        def run(**values: Any) -> None:
            unset = [name for name in names if values[name] in (None, [], ())]
            command(**{name: value for name, value in values.items() if name not in unset})

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run  # type: ignore[return-value]

    return extended
