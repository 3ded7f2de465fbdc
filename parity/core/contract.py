"""What a kernel promises."""

from __future__ import annotations

import math
from dataclasses import dataclass

from parity.errors import UsageError, unknown

from .format import Format
from .grades import GRADES

_MOST_ULPS = 2.0**40


@dataclass(frozen=True)
class Contract:
    """The default allowance, or `ulps` floats of slack (B), or atol + rtol * abs(t)."""

    ulps: float | None = None
    rtol: float | None = None
    atol: float | None = None
    fail_on: str = GRADES[1]
    """The mildest grade that breaks the promise."""

    def __post_init__(self) -> None:
        for name, value in self._tolerance.items():
            if not 0 <= value < math.inf:
                raise UsageError(f"{name} must be finite and not negative, not {value}")
        if self.ulps is not None and self.is_own:
            raise UsageError("give either ulps or rtol and atol: each sets the allowance")
        if self.ulps is not None and self.ulps > _MOST_ULPS:
            raise UsageError("ulps must be at most 2**40; for a looser allowance use rtol")
        if self.fail_on not in GRADES[1:]:
            raise unknown("grade to fail on", self.fail_on, GRADES[1:])

    @property
    def is_own(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def is_default(self) -> bool:
        return not self._tolerance

    @property
    def flags(self) -> tuple[str, ...]:
        """The allowance as it is given on the command line; nothing for the default."""
        return tuple(f"--{key}={float(value)!r}" for key, value in self._tolerance.items())

    def floats(self, fmt: Format) -> float:
        """B: by how many floats the input may be thought of as moved."""
        if self.ulps is not None:
            return self.ulps
        return 2 if fmt.bits == 16 else 4

    @property
    def _tolerance(self) -> dict[str, float]:
        given = {"ulps": self.ulps, "rtol": self.rtol, "atol": self.atol}
        return {key: value for key, value in given.items() if value is not None}
