"""The command line that shows a result or a finding again."""

from __future__ import annotations

from collections.abc import Sequence

from parity.core.impact import MINOR
from parity.core.results import Finding, Result, Results
from parity.core.results.cells import FROM_PYTHON

from . import numbers, text


def command(results: Results, sides: Sequence[Result], finding: Finding | None) -> list[str]:
    """The command's words, or none if no command line can repeat it.

    `sides` has one result, or the two of a comparison. The command evaluates one input if that
    shows the finding, and else runs the whole cell.
    """
    if not _can_be_repeated(results, sides, finding):
        return []
    first, cell = sides[0], sides[0].cell
    x = _sufficient_input(finding) if finding else None
    if x is None:
        words = ["parity", "sweep" if results.swept else "check", *(side.given for side in sides)]
        if flags := first.reference:
            return [*words, *flags, *first.contract, *_gate(results, first)]
        words += ["-a", cell.activation]
    else:
        words = ["parity", "eval", cell.activation, numbers.x_text(x, cell)]
        words += text.flat(("-b", side.given) for side in sides)
    if cell.dtype != "float32":
        words += ["-d", cell.dtype]
    if cell.out_dtype:
        words += ["--out-dtype", cell.out_dtype]
    if cell.direction != "forward" or x is None:
        words += ["--direction", cell.direction]
    return [*words, *first.contract]


def _gate(results: Results, result: Result) -> list[str]:
    """The `--fail-on` of a fused kernel, if it has one. That also sets the kernel's tolerance."""
    fail_on = result.fail_on or results.fail_on
    return [] if fail_on == MINOR else ["--fail-on", fail_on]


def _sufficient_input(finding: Finding) -> float | None:
    """The input that shows the finding by itself. None if it needs a tensor or a certain call."""
    return None if str(finding.scope) or finding.cause == "position" else finding.worst.x


def _can_be_repeated(results: Results, sides: Sequence[Result], finding: Finding | None) -> bool:
    if results.audit:
        return False  # It needs the model and its inputs.
    if any(side.provenance.in_process for side in sides):
        return False  # A function passed from Python has no name on the command line.
    if flags := sides[0].reference:
        return FROM_PYTHON not in flags
    if results.golden:
        return True
    if any(side.provenance.stored for side in sides):
        return False  # It may be a file of outputs, which means nothing without its inputs.
    return not (finding and finding.worst.place)  # A tensor op needs the user's file.
