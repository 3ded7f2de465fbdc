"""Numbers, tables and paragraphs for a terminal of 100 columns."""

from __future__ import annotations

import math
import re
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from decimal import Decimal

from parity.core.dtypes import find_format
from parity.core.results import CellKey, Finding, Point, Scope

WIDTH = 100
_LONGEST_EXPONENT = 5
_DIGITS = re.compile(r"^(every digit lost|only \d+ digits? right)(; )?")
_FAILURES = {"crash": "crashes", "exception": "raises an exception"}
_FAILURES["wrong_form"] = "returns the wrong shape or type"
_NAME = re.compile(r"\w*[(_\d]|[b-z] ")


def printable(text: str) -> str:
    """A user's text with its control characters spelled out, so that they stay text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def joined(*parts: str) -> str:
    """Those that are not empty, with semicolons between them."""
    return "; ".join(filter(None, parts))


def sentences(*parts: str) -> str:
    """Those that are not empty, each as a sentence. A name at the start keeps its case."""
    words = (part.rstrip(".") for part in parts if part)
    return " ".join((w if _NAME.match(w) else w[0].upper() + w[1:]) + "." for w in words)


def clipped(line: str) -> str:
    line = printable(line)
    return line if len(line) <= WIDTH else line[: WIDTH - 3] + "..."


def at_most(lines: list[str], most: int, noun: str) -> list[str]:
    """The last line then counts those left out."""
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"  and {len(lines) - most + 1:,} {noun}"]


def share(part: float) -> str:
    return f"{100 * part:.0f}%"


def condition_text(finding: Finding) -> str:
    if finding.when:
        return f"only {finding.condition}"
    right = finding.condition.removeprefix("only in some calls: ")
    return right and f"it fails on ordinary contiguous input, and is {right}"


def error_text(point: Point) -> str:
    """What is wrong with an output. A count of digits would only repeat its size."""
    remark = _DIGITS.sub("", point.remark)
    if math.isinf(point.ulp):
        return remark
    ulp, absolute = error_texts(point)
    size = f"off by {absolute}" + (f" ({ulp} ULP)" if point.ulp < 1000 else "")
    return joined(size, remark)


def failure_text(finding: Finding) -> str:
    """Of a call that has no output to show. Empty for any other."""
    verb = _FAILURES.get(finding.cause, "gives no result")
    verb = {"call_failed": verb, "input_altered": "alters its input,"}.get(finding.symptom, "")
    where = f"in the case '{place.about}'" if (place := finding.worst.place) else ""
    return verb and f"{verb} {finding.condition if finding.when else where}"


def x_text(x: float, cell: CellKey) -> str:
    """Enough digits to name this input exactly."""
    return find_format(cell.dtype).text(x)


def where_text(point: Point, cell: CellKey) -> str:
    if point.place is None:
        return f"x = {x_text(point.x, cell)}"
    return f"{point.place} ({point.place.variable} = {position_text(point, cell)})"


def position_text(point: Point, cell: CellKey) -> str:
    is_input = point.place is None or point.place.variable == "x"
    return x_text(point.x, cell) if is_input else f"{point.x:g}"


def extent_text(finding: Finding, cell: CellKey) -> str:
    """How many fail, and where."""
    if (place := finding.worst.place) is None:
        return f"{plural(finding.count, 'input')} {region_text(finding.region, cell)}"
    return f"{plural(finding.count, 'output')} of the case {place.case}"


def scope_text(symptom: str, region: tuple[float, float], cell: CellKey) -> str:
    """A baseline entry in words. `symptom` may end in @scope."""
    word, _, scope = symptom.partition("@")
    if (own := Scope.read(scope)).case:
        return f"{word}@{own.when}".removesuffix("@") + f" in {own.output} of {own.case}"
    return f"{symptom} {region_text(region, cell)}"


def region_text(region: tuple[float, float], cell: CellKey) -> str:
    low, high = ("nan" if math.isnan(end) else x_text(end, cell) for end in region)
    return f"at {low}" if low == high else f"from {low} to {high}"


def digits_for(*points: Point) -> int:
    """Seven digits, or as many more as it takes for an error to show."""
    needed = [
        2 + math.ceil(math.log10(abs(point.got)) - math.log10(point.absolute))
        for point in points
        if point.grade != "accurate" and point.got and 0 < point.absolute < math.inf
    ]
    return min(17, max([7, *needed]))


def truth_text(truth: str, digits: int) -> str:
    """The truth may lie far outside float64's range."""
    value, (mantissa, _, exponent) = float(truth), truth.partition("e")
    if not exponent or 1e-300 < abs(value) < math.inf:
        return f"{value:.{digits}g}"
    if len(exponent) > _LONGEST_EXPONENT:
        return f"{'-' if truth.startswith('-') else ''}{'huge' if value else 'tiny'}"
    return f"{Decimal(mantissa):.{digits}g}e{exponent}"


def error_texts(point: Point) -> list[str]:
    """The error in ULP and as an absolute value."""
    if math.isinf(point.ulp):
        return ["-", "-"]
    ulp = f"{point.ulp:.2f}" if point.ulp < 1000 else f"{point.ulp:.1e}"
    return [ulp, f"{point.absolute:.2g}"]


def paragraph(lead: str, text: str) -> list[str]:
    """`text` after `lead`, with further lines indented to match."""
    wrapper = textwrap.TextWrapper(WIDTH, lead, " " * len(lead), break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def cure(lead: str, words: str) -> list[str]:
    """A formula stays on one line, to be pasted. What it is made of follows on another."""
    parts = [words] if len(lead + words) <= WIDTH else re.split(r"(?<=,) (?=with )|(?<=;) ", words)
    return flat(paragraph(" " * len(lead) if n else lead, part) for n, part in enumerate(parts))


def command(lead: str, words: Iterable[str]) -> list[str]:
    """A shell command, continued over as many lines as it needs."""
    lines = [lead[:-1]]
    for word in words:
        quoted = shlex.quote(printable(word))
        if len(lines[-1]) + len(quoted) + 3 > WIDTH and len(lines[-1]) > len(lead):
            lines[-1] += " \\"
            lines.append(" " * len(lead))
        lines[-1] += f" {quoted}"
    return lines


def table(rows: Sequence[Sequence[str]], indent: int = 2) -> list[list[str]]:
    """The lines of each row. Columns that do not fit continue on a further line."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    laid_out = []
    for row in rows:
        lines = [" " * indent]
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            room = len(cell) if index == len(widths) - 1 else width
            if len(lines[-1]) + room > WIDTH and lines[-1].strip():
                lines.append(" " * (indent + 4))
            if len(lines[-1]) + len(cell) > WIDTH:
                lines[-1:] = paragraph(lines[-1], cell)
            else:
                lines[-1] += cell.ljust(width + 2)
        laid_out.append([line.rstrip() for line in lines if line.strip()])
    return laid_out


def flat(groups: Iterable[Iterable[str]]) -> list[str]:
    return [line for group in groups for line in group]


def note(remark: str) -> list[str]:
    """A command at its end, in backticks, gets lines of its own, to be copied."""
    words, _, quoted = remark.partition("`parity ")
    if not quoted.endswith("`"):
        return paragraph("note  ", remark)
    try:
        return paragraph("note  ", words) + command(" " * 8, ["parity", *shlex.split(quoted[:-1])])
    except ValueError:  # It was edited.
        return paragraph("note  ", remark)
