"""Phrases for every format, and paragraphs and tables for a terminal of 100 columns."""

from __future__ import annotations

import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

WIDTH = 100
LONGEST_TEXT = 300
"""In characters: the bound on a name or a message in a summary or on the page."""
MOST_NAMES = 3
"""How many a short list names, before it counts the rest."""
_BEFORE_QUOTED_CODE = re.compile(r", (?=(?:called )?at \S+ line \d+: )")
_BEGINS_WITH_A_NAME = re.compile(r"\w*[(_\d]|[b-z] ")  # as exp(x), gelu_tanh, float16 or x


def printable(text: str) -> str:
    """A user's text with its control characters spelled out, so that they stay text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(words: str, longest: int = LONGEST_TEXT) -> str:
    """The words made printable, and cut to `longest` characters with dots at the end."""
    words = printable(words)
    return words if len(words) <= longest else words[: longest - 3] + "..."


def clipped(line: str) -> str:
    """A line cut to the terminal's width."""
    return shortened(line, WIDTH)


def plural(count: int, noun: str) -> str:
    """As in "1 cell" or "1,200 cells"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted(counts: Counter[Any], order: Sequence[str], unit: str = "cell") -> str:
    """As in "2 cells wrong, 5 accurate": each word of `order` whose count is not zero."""
    parts: list[str] = []
    for word in order:
        if count := counts[word]:
            parts.append(f"{count} {word}" if parts else f"{plural(count, unit)} {word}")
    return ", ".join(parts)


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return joined(", ".join(words[:-1]), *words[-1:], between=" and ")


def first_few(names: Sequence[str], limit: int | None = MOST_NAMES, between: str = ", ") -> str:
    """As in "a, b, c and 4 more". With no limit, all are named."""
    if limit is None or len(names) <= limit:
        return between.join(names)
    return f"{between.join(names[:limit])} and {len(names) - limit:,} more"


def joined(*parts: str | None, between: str = "; ") -> str:
    """Joins the parts that are not empty."""
    return between.join(filter(None, parts))


def sentences(*parts: str) -> str:
    """Makes a sentence of each part that is not empty. A name at the start keeps its case."""
    clauses = (part.rstrip(".") for part in parts if part)
    return " ".join(f"{_capitalised(clause)}." for clause in clauses)


def _capitalised(clause: str) -> str:
    return clause if _BEGINS_WITH_A_NAME.match(clause) else clause[0].upper() + clause[1:]


def timestamp(iso_time: str) -> str:
    """The time of a run, as a reader would write it."""
    return shortened(iso_time.replace("T", " ").replace("+00:00", " UTC"))


def split_command(remark: str) -> tuple[str, str]:
    """A remark's words, and the `parity ...` command in backticks that it ends in, if any."""
    words, _, quoted = remark.partition("`parity ")
    return (words, f"parity {quoted[:-1]}") if quoted.endswith("`") else (remark, "")


def flat(groups: Iterable[Iterable[str]]) -> list[str]:
    return [line for group in groups for line in group]


def document(sections: Iterable[list[str]]) -> str:
    """Joins the lines of the sections that have any, with a blank line between two sections."""
    return "\n\n".join("\n".join(section) for section in sections if section)


def at_most(lines: list[str], limit: int, noun: str) -> list[str]:
    """Cuts to `limit` lines, of which the last counts those left out: "and 4 `noun`"."""
    if len(lines) <= limit:
        return lines
    return [*lines[: limit - 1], f"  and {len(lines) - limit + 1:,} {noun}"]


def paragraph(lead: str, text: str) -> list[str]:
    """Wraps `text` after `lead`, with further lines indented to match. No text gives no lines."""
    wrapper = textwrap.TextWrapper(WIDTH, lead, " " * len(lead), break_on_hyphens=False)
    return wrapper.wrap(printable(text))


def with_code(lead: str, words: str) -> list[str]:
    """Wraps an error's words. Each line of the user's code that it quotes gets a line to itself."""
    message, *quoted = _BEFORE_QUOTED_CODE.split(words)
    lines, indent = paragraph(lead, message), " " * (len(lead) + 2)
    for line in quoted:
        if len(indent + line) <= WIDTH:
            lines += paragraph(indent, line)
        else:  # The code may yet fit whole, below its place.
            place, _, code = line.partition(": ")
            lines += paragraph(indent, f"{place}:") + paragraph(f"{indent}  ", code)
    return lines


def cure(lead: str, words: str) -> list[str]:
    """Wraps a cure between its clauses, so that a formula stays on one line, to be pasted."""
    if len(lead + words) <= WIDTH:
        return paragraph(lead, words)
    first, *rest = re.split(r"(?<=,) (?=with )|(?<=;) ", words)
    return paragraph(lead, first) + flat(paragraph(" " * len(lead), clause) for clause in rest)


def command(lead: str, words: Iterable[str]) -> list[str]:
    """A shell command after `lead`, continued over as many lines as it needs."""
    lines = [lead[:-1]]  # Each word brings its own space.
    for word in words:
        quoted = shlex.quote(printable(word))
        overflows = len(f"{lines[-1]} {quoted} \\") > WIDTH
        if overflows and len(lines[-1]) > len(lead):
            lines[-1] += " \\"
            lines.append(" " * len(lead))
        lines[-1] += f" {quoted}"
    return lines


def note(remark: str) -> list[str]:
    """A remark as a note. A command at its end gets lines of its own, to be copied."""
    words, quoted = split_command(remark)
    if not quoted:
        return paragraph("note  ", remark)
    try:
        return paragraph("note  ", words) + command(" " * 8, shlex.split(quoted))
    except ValueError:  # The remark was edited, and its quotes no longer pair up.
        return paragraph("note  ", remark)


def table(rows: Sequence[Sequence[str]], indent: int = 2) -> list[list[str]]:
    """Aligns the columns, and gives the lines of each row. What does not fit takes a new line."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [_row_lines(row, widths, indent) for row in rows]


def _row_lines(row: Sequence[str], widths: Sequence[int], indent: int) -> list[str]:
    lines = [" " * indent]
    for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
        is_last = column == len(widths) - 1
        room = len(cell) if is_last else width
        if len(lines[-1]) + room > WIDTH and lines[-1].strip():
            lines.append(" " * (indent + 4))
        if len(lines[-1]) + len(cell) > WIDTH:
            lines[-1:] = paragraph(lines[-1], cell)
        else:
            lines[-1] += cell.ljust(width + 2)
    return [line.rstrip() for line in lines if line.strip()]
