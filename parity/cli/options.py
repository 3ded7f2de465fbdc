"""The options that commands share, each spelled once."""

from pathlib import Path
from typing import Annotated

from typer import Option

Activations = Annotated[
    list[str] | None,
    Option(
        "-a",
        "--activation",
        metavar="NAME",
        help="An activation, such as gelu or elu:alpha=0.5. Repeatable. [default: all]",
    ),
]
Types = Annotated[
    list[str] | None,
    Option(
        "-d",
        "--dtype",
        metavar="TYPE",
        help="float16, bfloat16, float32 or float64. Repeatable. [default: float32]",
    ),
]
Type = Annotated[
    list[str] | None,
    Option("-d", "--dtype", metavar="TYPE", help="The type of the values. [default: float32]"),
]
Direction = Annotated[
    str | None, Option(metavar="forward|gradient", help="Grade one direction only.")
]
Inputs = Annotated[
    str | None,
    Option(metavar="FILE", help="Your own inputs: .npy, .npz, .safetensors, .bin, CSV or text."),
]
FailOn = Annotated[
    str | None,
    Option(metavar="imprecise|wrong", help="The mildest grade that fails. [default: imprecise]"),
]
Strict = Annotated[
    bool | None, Option("--strict/--no-strict", help="Fail on a baseline's FIXED entries too.")
]
Conditions = Annotated[
    bool | None,
    Option(
        "--conditions/--no-conditions",
        help="Also try other lengths, layouts, threads and dy. [default: on]",
    ),
]
Repro = Annotated[
    Path | None, Option(metavar="DIR", help="Write a script and a bug report for each finding.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write the report's page.")]
Baseline = Annotated[
    Path | None, Option(metavar="FILE", help="Fail only on what is NEW or WORSE than in this file.")
]
SaveBaseline = Annotated[
    Path | None, Option(metavar="FILE", help="Accept this run's findings into this file.")
]
Json = Annotated[
    str | None, Option("--json", metavar="FILE", help="Write JSON; - puts it alone on stdout.")
]
Ulps = Annotated[
    float | None,
    Option("-B", "--ulps", metavar="B", help="The allowance in floats. [default: 4; 16-bit: 2]"),
]
Rtol = Annotated[float | None, Option(metavar="R", help="Allow atol + rtol * |truth| instead.")]
Atol = Annotated[float | None, Option(metavar="A", help="See --rtol.")]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="The limit on one call of a kernel. [default: 60]")
]
Everything = Annotated[bool, Option("--all", help="Print every finding and every result.")]
