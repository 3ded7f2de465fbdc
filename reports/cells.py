"""One cell in words: what was graded, and how closely. `facts.py` words its findings.

As there, a phrase that does not apply is the empty string.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from parity.core.results import NEW, WORSE, Comparison, Finding, Result, Results

from . import numbers, text
from .facts import Facts

_MANY_TOLERANCES = 2  # From here up, a multiple reads better than a percentage.


def is_tolerated(results: Results, result: Result) -> bool:
    """Whether the cell has findings, and the run tolerates them all."""
    return bool(result.findings) and all(results.tolerates(f, result) for f in result.findings)


def yardstick(results: Iterable[Result]) -> str:
    """What the tolerated findings of these results are about as good as."""
    names = ("the reference" if result.reference else "the usual formula" for result in results)
    return " or ".join(dict.fromkeys(names))


def subject(result: Result) -> str:
    """The cell, for a heading. A reference's name is left out, lest it be taken for what fails."""
    cell = result.cell
    return f"{cell.types} {cell.direction}" if result.reference else str(cell)


def against(result: Result) -> str:
    """Where the truth comes from, if that is a user's reference."""
    return f"{result.cell.activation}, replayed in float64" if result.reference else ""


def excused(result: Result) -> str:
    """How many outputs the reference's own faults left ungraded, and what those faults are."""
    count = result.notes.get("beyond_the_reference")
    if not count:
        return ""
    outputs = "1 output was" if count == 1 else f"{count:,} outputs were"
    return f"{outputs} not graded: the reference {result.excused or 'is wrong there itself'}"


def tolerated(result: Result, findings: Sequence[Finding]) -> str:
    """Counts these tolerated findings, and shows the one with the largest error."""
    worst = Facts(result, max(findings, key=lambda finding: finding.worst.absolute))
    count = text.plural(len(findings), "tolerated finding")
    return f"{count}, at worst {worst.got} in place of {worst.truth} at {worst.where}"


def unreached(result: Result) -> str:
    """For a model: the kernel's findings at inputs that the model's values do not reach."""
    findings = []
    for finding in result.unreached:
        region = numbers.region_text(finding.region, result.cell)
        findings.append(f"{finding.grade} {region} ({finding.worst.remark})")
    return text.first_few(findings, between="; ")


def headroom(result: Result) -> str:
    """How close a result came to its tolerance, or how far past it a known fault lies."""
    if result.max_ulp is None:
        return ""
    if result.used is None:
        return f"at most {result.max_ulp:.3g} ULP off"
    if result.used >= _MANY_TOLERANCES:
        return f"up to {numbers.rough(result.used)} times its tolerance"
    words = f"using {numbers.whole_percent(result.used)} of its tolerance"
    if result.sharpness:
        words += f"; this would catch a relative error of {numbers.percent(result.sharpness)}"
    return words


def difference(comparison: Comparison) -> str:
    """How many outputs of the two sides differ, by how much, and which is closer to the truth."""
    gap = comparison.difference
    if gap is None:
        return ""
    if not gap.share:
        return "on ordinary inputs their outputs are the same, bit for bit"
    if gap.share > 0.99:  # Two digits would round it to 100%.
        share = f"{100 * gap.share:.3g}%"
    else:
        share = numbers.percent(max(gap.share, 1e-4))
    words = f"on ordinary inputs {share} of their outputs differ"
    if gap.max_abs:
        is_few_ulp = gap.max_ulp < numbers.MANY_ULP
        largest = f"{gap.max_ulp:.3g} ULP" if is_few_ulp else f"{gap.max_abs:.2g}"
        words += f", by at most {largest}"
    return f"{words}; {gap.closer or 'neither'} is closer to the truth"


def kernel_flags(results: Results, result: Result) -> str:
    """The flags that a kernel was graded under, unless they are the whole run's."""
    limits = [f"--range={':'.join(results.limits)}"] if results.limits else []
    flags = () if list(result.contract) == [*results.rule, *limits] else result.contract
    if result.fail_on not in (None, results.fail_on):
        flags += (f"--fail-on={result.fail_on}",)
    return " ".join(flags)


def inputs(result: Result) -> str:
    """What was graded: "all 65,536 inputs", or "96 outputs of 4 cases"."""
    if result.cases:
        return f"{text.plural(result.inputs, 'output')} of {text.plural(result.cases, 'case')}"
    count = text.plural(result.inputs, "input")
    return f"all {count}" if result.exhaustive and result.inputs > 1 else count


def news_first(result: Result) -> list[Finding]:
    """The cell's findings, with those that are NEW or WORSE before the rest."""
    return sorted(result.findings, key=lambda finding: finding.standing not in (NEW, WORSE))


def notes(result: Result) -> str:
    """Each note that excused some outputs, with their number."""
    counts = result.notes.items()
    return ", ".join(f"{note.replace('_', ' ')} ({count:,})" for note, count in counts)
