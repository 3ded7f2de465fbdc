"""A reproducer as a short bug report in Markdown."""

from __future__ import annotations

import platform
import re

from parity.core.dtypes import find_format
from parity.core.results import Reproducer

from . import script, text
from .markdown import escaped

_LONGEST_QUOTED = 4000


def render(one: Reproducer) -> str:
    result, finding, worst = one.result, one.finding, one.finding.worst
    cell, fmt = result.cell, find_format(result.cell.dtype)
    ulp, absolute = text.error_texts(worst)
    bits = "" if worst.place else f" (bits {fmt.to_bits(worst.x):#x})"
    how = "from the reference in float64" if result.reference else "certified in ball arithmetic"
    facts = {
        "Input": text.where_text(worst, cell) + bits,
        "Result": repr(worst.got),
        "Truth": f"{worst.truth}, {how}",
        "Error": worst.remark + ("" if ulp == "-" else f"; {ulp} ULP, {absolute} absolute"),
        "Extent": text.extent_text(finding, cell),
        "Condition": text.condition_text(finding),
        "Trigger": "" if finding.when else finding.trigger,
        "Smallest call": finding.call,
        "Cause": ": ".join(filter(None, (finding.cause, finding.explanation))),
        "Usual cure": finding.cure,
        "Versions": str(result.provenance),
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
    }
    title = f"{result.label}: {cell} is {finding.grade} at {text.where_text(worst, cell)}"
    parts = [
        f"# {escaped(title)}",
        "\n".join(f"- **{name}:** {escaped(words)}" for name, words in facts.items() if words),
    ]
    if one.trial and one.trial.sample.name:
        named = ", ".join(f"{key}={value}" for key, value in one.trial.sample.params.items())
        call = f", for a call with {named}" if named else ""
        parts.append(f"`{one.name}.npz` has the input tensors{call}.")
    if one.script is None:
        why = "no smaller call showed it again"
        if not result.provenance.repeatable:
            why = "the kernel cannot be run from another process"
        return "\n\n".join([*parts, f"There is no script: {why}.\n"])
    parts.append(f"`{one.name}.py` shows it, and fails until it is cured.")
    if len(source := script.render(one)) <= _LONGEST_QUOTED:
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", source))])
        parts.append(f"{fence}python\n{source}{fence}")
    return "\n\n".join(parts) + "\n"
