"""The vocabulary of grading: tolerances, the ways to fail, notes, and graded outputs."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.errors import UsageError

from .format import Floats, Format, Mask
from .results import GRADES

_MOST_ULPS = 2.0**40

# An imprecise output within this many allowances may come and go with the CPU.
MARGINAL_ALLOWANCES = 2


@dataclass(frozen=True)
class Tolerance:
    """The allowance: `ulps` floats of slack (B), or the user's own atol + rtol * abs(t)."""

    ulps: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be finite and not negative, not {value}")
        if self.ulps is not None and self.is_own:
            raise UsageError("give either ulps or rtol and atol: each sets the allowance")
        if self.ulps is not None and self.ulps > _MOST_ULPS:
            raise UsageError("ulps must be at most 2**40; for a looser allowance use rtol")

    @property
    def is_own(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def flags(self) -> tuple[str, ...]:
        """How it is given on the command line; nothing for the default."""
        return tuple(
            f"--{key}={float(value)!r}" for key, value in vars(self).items() if value is not None
        )

    def floats(self, fmt: Format) -> float:
        """B: by how many floats the input may be thought of as moved."""
        if self.ulps is not None:
            return self.ulps
        return 2 if fmt.bits == 16 else 4


class Symptom(enum.IntEnum):
    """The way in which an output fails. All but the first two are graded `wrong`."""

    NONE = 0
    DIGITS_LOST = 1
    FAR_OFF = 2
    OUT_OF_RANGE = 3
    NAN = 4
    INFINITE = 5
    FINITE = 6
    NAN_LOST = 7
    CALL_FAILED = 8
    INPUT_ALTERED = 9

    @property
    def grade(self) -> str:
        return GRADES[min(self, 2)]

    @property
    def word(self) -> str:
        return self.name.lower()


class Note(enum.IntFlag):
    """A choice on which honest kernels differ."""

    SIGN_OF_ZERO = enum.auto()
    PARAMETER_ROUNDED = enum.auto()
    INPUT_FLUSHED = enum.auto()
    RESULT_FLUSHED = enum.auto()
    KINK = enum.auto()
    NAN_AT_CLOSED_GATE = enum.auto()
    GRADIENT_AT_NAN_OR_INF = enum.auto()
    OVERFLOW_WITHIN_ALLOWANCE = enum.auto()
    NAN_WHERE_UNDEFINED = enum.auto()


# With any other note, the distance from the truth is not the kernel's error.
_STILL_MEASURED = int(Note.SIGN_OF_ZERO | Note.PARAMETER_ROUNDED)


@dataclass(frozen=True)
class Graded:
    """Each output of one run, with its grade. All arrays have the same length."""

    x: Floats
    got: Floats
    truth: Floats
    symptom: NDArray[np.uint8]
    notes: NDArray[np.uint16]
    ulps: Floats
    absolute: Floats
    allowance: Floats
    """As an absolute error."""
    allowed: Floats
    """The allowance in ULP."""
    reading: NDArray[np.uint8]
    """0 for the parameters as given, else one more than the index in `Case.roundings`."""

    @property
    def severity(self) -> NDArray[np.uint8]:
        """Each output's index in GRADES."""
        return np.minimum(self.symptom, 2)

    @property
    def failing(self) -> Mask:
        return np.not_equal(self.symptom, 0)

    @property
    def firm(self) -> Mask:
        """The failures that are more than marginal."""
        with np.errstate(over="ignore"):
            beyond = self.absolute > MARGINAL_ALLOWANCES * self.allowance
        firm: Mask = self.failing & ((self.severity == 2) | beyond)
        return firm

    @property
    def measured(self) -> Mask:
        """Outputs whose error means something: not excused, nor a due NaN or infinity."""
        excused = (self.notes | _STILL_MEASURED) != _STILL_MEASURED
        measured: Mask = self.failing | (~excused & np.isfinite(self.got))
        return measured

    def __getitem__(self, where: Any) -> Graded:
        return Graded(*(column[where] for column in vars(self).values()))

    @classmethod
    def join(cls, parts: Sequence[Graded]) -> Graded:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __setitem__(self, where: Any, other: Graded) -> None:
        for name, column in vars(self).items():
            column[where] = getattr(other, name)

    def excuse(self, where: Any, note: Note) -> None:
        self.symptom[where] = Symptom.NONE
        self.notes[where] |= int(note)
