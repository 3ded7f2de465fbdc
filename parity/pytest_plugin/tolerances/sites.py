"""What each line of a test would let pass, as a summary and as JSON."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

FORMAT = 1
ERRORS = (*(float(f"{digit}e{power}") for power in range(-7, 2) for digit in (1, 2, 5)), math.inf)
"""The relative errors that are tried. The last stands for one that is larger than all."""

_REPLACEMENT = "parity.assert_accurate(kernel, reference=reference, inputs=(x, ...))"


class SiteKey(NamedTuple):
    """A line of a test, and one dtype that is compared there."""

    file: str
    line: int
    dtype: str


@dataclass
class CallSite:
    """The comparisons of one SiteKey. The first four fields count them."""

    calls: int = 0
    weak: int = 0
    zeros_pass: int = 0
    opposite_sign_passes: int = 0
    catches: float = 0.0
    """The least relative error that all of them would catch."""
    error: float = 0.0
    """The largest that the kernel really had."""

    def add(self, other: CallSite) -> None:
        self.calls += other.calls
        self.weak += other.weak
        self.zeros_pass += other.zeros_pass
        self.opposite_sign_passes += other.opposite_sign_passes
        self.catches, self.error = max(self.catches, other.catches), max(self.error, other.error)


@dataclass
class SuiteAudit:
    """Of a whole run."""

    sites: defaultdict[SiteKey, CallSite] = field(default_factory=lambda: defaultdict(CallSite))
    not_asked: int = 0
    """The comparisons that could not be asked again."""

    def as_json(self) -> dict[str, Any]:
        sites = [
            {**line._asdict(), **asdict(site), "catches": _or_none(site.catches)}
            for line, site in self._worst_first()
        ]
        return {"format": FORMAT, "not_asked": self.not_asked, "sites": sites}

    def add_json(self, other: dict[str, Any]) -> None:
        self.not_asked += other["not_asked"]
        for entry in map(dict, other["sites"]):
            line = SiteKey(*map(entry.pop, SiteKey._fields))
            entry["catches"] = entry["catches"] or math.inf
            self.sites[line].add(CallSite(**entry))

    def summary(self) -> list[str]:
        total = CallSite()
        for site in self.sites.values():
            total.add(site)
        lines = [f"{total.weak:,} of {total.calls:,} comparisons of floats are weak."]
        if self.not_asked:
            lines[0] += f" {self.not_asked:,} more could not be asked again."
        if not total.calls:
            lines.append(
                "If the tests compare with a helper, name it: --parity-comparison MODULE:NAME"
            )
        if not total.weak:
            return lines
        rows = [_row(line, site) for line, site in self._worst_first() if site.weak]
        rows.insert(0, ["test", "dtype", "weak", "would catch", "real error", "would pass"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return [
            *lines,
            "",
            *table,
            "",
            "Such a test needs no tolerance, with:",
            f"    {_REPLACEMENT}",
        ]

    def _worst_first(self) -> list[tuple[SiteKey, CallSite]]:
        def badness(item: tuple[SiteKey, CallSite]) -> tuple[float, ...]:
            _, site = item
            return -site.zeros_pass / site.calls, -site.catches, -site.weak

        asked = [(line, self.sites[line]) for line in sorted(self.sites) if self.sites[line].calls]
        return sorted(asked, key=badness)


def _row(line: SiteKey, site: CallSite) -> list[str]:
    counts = {"zeros": site.zeros_pass, "the opposite sign": site.opposite_sign_passes}
    passing = [
        words if count == site.weak else f"{words} ({count})"
        for words, count in counts.items()
        if count
    ]
    return [
        f"{line.file}:{line.line}",
        line.dtype,
        f"{site.weak:,} of {site.calls:,}",
        _share(site.catches) if site.catches < math.inf else f"over {_share(ERRORS[-2])}",
        _share(site.error),
        ", ".join(passing),
    ]


def _share(error: float) -> str:
    if error < 1e-4:
        return f"{error:.0e}" if error else "0"
    return f"{float(f'{100 * error:.2g}'):,g}%"


def _or_none(number: float) -> float | None:
    return number if number < math.inf else None
