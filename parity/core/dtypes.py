"""float8, float4, quantised integers, and each type by name. Workers import this: numpy only."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from parity.errors import UsageError, require_known, unknown

from .format import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS, Floats, Format, read_number

_SIGN_OF_A_BYTE = 0x80


class _E5M2(Format):
    """The upper byte of a float16."""

    def pack(self, values: ArrayLike) -> NDArray[Any]:
        return np.asarray(FLOAT16.pack(values).view(np.uint16) >> 8, np.uint8)

    def unpack(self, raw: NDArray[Any]) -> Floats:
        return FLOAT16.unpack(np.asarray(raw.astype(np.uint16) << 8))

    def cast(self, values: ArrayLike) -> NDArray[Any]:
        saturated = np.clip(np.asarray(values, np.float64), -self.largest, self.largest)
        return super().cast(np.where(np.isinf(values), values, saturated))


@dataclass(frozen=True)
class _FiniteByte(Format):
    """A float8 without an infinity. Its top binade holds numbers."""

    nan_code: int
    """0x7F, of either sign, takes the place of the largest number. 0x80 takes that of -0."""

    @property
    def largest(self) -> float:
        return float(self._sizes[-1])

    @property
    def nan_bits(self) -> int:
        return self.nan_code

    def pack(self, values: ArrayLike) -> NDArray[Any]:
        sizes = np.abs(values)
        codes = np.searchsorted(self._sizes, sizes, side="right") - 1
        codes = np.where(sizes <= self.largest, codes, self.nan_code)
        is_negative = np.signbit(values) & ((codes != 0) | (self.nan_code != _SIGN_OF_A_BYTE))
        return np.asarray(np.where(is_negative, codes | _SIGN_OF_A_BYTE, codes), np.uint8)

    def unpack(self, raw: NDArray[Any]) -> Floats:
        return np.asarray(self._values[raw.view(np.uint8)])

    def cast(self, values: ArrayLike) -> NDArray[Any]:
        return super().cast(np.clip(np.asarray(values, np.float64), -self.largest, self.largest))

    @cached_property
    def _sizes(self) -> Floats:
        """Of its numbers from 0 up, each at the place of its code."""
        per_binade = 1 << (self.precision - 1)
        binades, fractions = np.divmod(np.arange(self.nan_code), per_binade)
        normal = np.ldexp(per_binade + fractions.astype(np.float64), binades - 1)
        return np.where(binades > 0, normal, fractions) * self.smallest

    @cached_property
    def _values(self) -> Floats:
        """Of each of the 256 codes."""
        positive = np.append(self._sizes, np.nan)[:_SIGN_OF_A_BYTE]
        values = np.concatenate([positive, -positive])
        values[self.nan_code] = np.nan
        return values


class _Exponent(Format):
    """A byte that is all exponent, as the scales of MX formats are. It has no sign and no zero."""

    @property
    def largest(self) -> float:
        return 1 / self.smallest

    @property
    def nan_bits(self) -> int:
        return 0xFF

    def ulp(self, values: ArrayLike) -> Floats:
        """The distance to the power below, which is the nearer neighbour."""
        return super().ulp(values) / 2

    def round(self, values: ArrayLike) -> Floats:
        """As torch does: it drops the sign, and a tie goes up."""
        sizes = np.maximum(np.abs(np.asarray(values, np.float64)), self.smallest)
        below = super().ulp(sizes)
        rounded = np.where(sizes < 1.5 * below, below, below + np.minimum(below, self.largest))
        return np.where(np.isnan(sizes), np.nan, np.where(rounded > self.largest, np.inf, rounded))

    def pack(self, values: ArrayLike) -> NDArray[Any]:
        _, exponents = np.frexp(np.maximum(np.abs(values), self.smallest))
        codes = exponents - 1 - self.min_exponent
        return np.asarray(np.where(np.abs(values) <= self.largest, codes, self.nan_bits), np.uint8)

    def unpack(self, raw: NDArray[Any]) -> Floats:
        codes = raw.view(np.uint8).astype(np.int32)
        return np.where(codes == self.nan_bits, np.nan, np.ldexp(1.0, codes + self.min_exponent))

    def text(self, value: float) -> str:
        return f"{value:.7g}"


@dataclass(frozen=True)
class Quantised(Format):
    """Integer codes, each of which stands for scale * (code - zero)."""

    scale: float
    zero: int

    @property
    def is_integer(self) -> bool:
        return True

    @property
    def has_short_range(self) -> bool:
        return True

    @property
    def smallest_normal(self) -> float:
        return self.scale

    @property
    def smallest(self) -> float:
        return self.scale

    @property
    def largest(self) -> float:
        return self.scale * max(map(abs, self._ranks))

    def ulp(self, values: ArrayLike) -> Floats:
        return np.full(np.shape(values), self.scale)

    def held(self, values: Floats) -> Floats:
        low, high = self._ranks
        return np.clip(values, self.scale * low, self.scale * high)

    def round(self, values: ArrayLike) -> Floats:
        steps = self.held(np.asarray(values, np.float64)) / self.scale
        return np.asarray(self.scale * np.rint(steps) + 0.0)

    def nearest(self, exact: Fraction) -> float:
        low, high = self._ranks
        return self.scale * min(max(round(exact / Fraction(self.scale)), low), high)

    def pack(self, values: ArrayLike) -> NDArray[Any]:
        """The codes of these values. NaN becomes the code of 0."""
        return np.asarray(self.rank(values) + self.zero).astype(self.dtype)

    def unpack(self, raw: NDArray[Any]) -> Floats:
        return np.asarray(self.scale * (raw.view(self.dtype).astype(np.float64) - self.zero))

    def rank(self, values: ArrayLike) -> NDArray[np.int64]:
        return np.asarray(np.rint(np.nan_to_num(self.round(values)) / self.scale), np.int64)

    def step(self, values: ArrayLike, floats: ArrayLike) -> Floats:
        return self.round(self.scale * (self.rank(values) + np.asarray(floats)))

    def text(self, value: float) -> str:
        return f"{value:.7g}"

    @property
    def _ranks(self) -> tuple[int, int]:
        """Its lowest and highest value, in units of the scale."""
        codes = np.iinfo(self.dtype)
        return codes.min - self.zero, codes.max - self.zero


_BYTE = np.dtype(np.uint8)
# The types of one byte: each with its significant bits, its least normal exponent and its floor.
E4M3 = _FiniteByte("float8_e4m3fn", _BYTE, 4, -6, 0.0, nan_code=0x7F)
E5M2 = _E5M2("float8_e5m2", _BYTE, 3, -14, 0.0)
E4M3_FNUZ = _FiniteByte("float8_e4m3fnuz", _BYTE, 4, -7, 0.0, nan_code=0x80)
E5M2_FNUZ = _FiniteByte("float8_e5m2fnuz", _BYTE, 3, -15, 0.0, nan_code=0x80)
E8M0 = _Exponent("float8_e8m0fnu", _BYTE, 1, -127, 0.0)
FLOAT4_PAIRS = Quantised("float4_e2m1fn_x2", _BYTE, 8, 0, 0.0, 1.0, 0)
"""Each place holds two codes, and so its value is the byte."""
FLOAT4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""Of each code."""
FLOAT8S = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
"""Those that tensor cores multiply."""
ONLY_FOR_REFERENCES = (E4M3_FNUZ, E5M2_FNUZ, E8M0, FLOAT4_PAIRS)
"""No backend runs the catalogue's ops in these."""

INTEGER = Quantised("integer", np.dtype(np.int64), 64, 0, 0.0, 1.0, 0)
"""The integers and booleans that a user's reference gives, of whatever type."""
INTEGERS = ("int8", "uint8", "int16")

_FLOATS = {
    **FORMATS,
    INTEGER.name: INTEGER,
    **{fmt.name: fmt for fmt in ONLY_FOR_REFERENCES},
    **dict.fromkeys(("half", "fp16", "f16"), FLOAT16),
    **dict.fromkeys(("bf16",), BFLOAT16),
    **dict.fromkeys(("single", "fp32", "f32"), FLOAT32),
    **dict.fromkeys(("double", "fp64", "f64"), FLOAT64),
    **dict.fromkeys((E4M3.name, "e4m3", "e4m3fn"), E4M3),
    **dict.fromkeys((E5M2.name, "e5m2"), E5M2),
}
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-100, 2.0**100


def find_format(name: object) -> Format:
    """The type meant by a name, or by a numpy or torch dtype."""
    return _named(str(getattr(name, "__name__", name)).strip().lower().removeprefix("torch."))


def find_float(name: object, purpose: str) -> Format:
    """As `find_format`, but only for the four types that kernels compute in.

    `purpose` names what takes the type, for the error.
    """
    fmt = find_format(name)
    if fmt.name not in FORMATS:
        raise UsageError(f"{purpose} takes one of {', '.join(FORMATS)}, not {fmt.name}")
    return fmt


@cache
def _named(text: str) -> Format:
    """The type of a lower-case name. Each type is one object, however it was spelled."""
    if text in _FLOATS:
        return _FLOATS[text]
    kind, _, options = (part.strip() for part in text.partition(":"))
    if kind not in INTEGERS:
        raise unknown("type", text, [*FORMATS, E4M3.name, E5M2.name, *INTEGERS])
    scale, zero = _scale_and_zero(kind, options, text)
    name = f"{kind}:scale={repr(scale).removesuffix('.0')},zero={zero}"
    if name != text:
        return _named(name)
    return Quantised(name, np.dtype(kind), np.iinfo(kind).bits, 0, 0.0, scale, zero)


def _scale_and_zero(kind: str, options: str, text: str) -> tuple[float, int]:
    """Reads `scale=S,zero=Z` for an integer type. `text` is the type's whole name, for errors."""
    pairs = [re.split(r"\s*=\s*", pair.strip(), maxsplit=1) for pair in options.split(",")]
    complete = [pair for pair in pairs if len(pair) == 2]
    written = {key.removesuffix("_point"): value for key, value in complete}
    if len(written) != len(pairs) or "scale" not in written:
        raise UsageError(
            f"write {text!r} as {kind}:scale=S,zero=Z, such as {kind}:scale=1/16,zero=0"
        )
    require_known(f"option of {kind}", written, ("scale", "zero"))
    scale, zero = read_number(written["scale"]), read_number(written.get("zero", "0"))
    if not _SMALLEST_SCALE <= scale <= _LARGEST_SCALE:
        raise UsageError(f"scale={written['scale']}: it must lie from 2^-100 to 2^100")
    codes = np.iinfo(kind)
    if not codes.min <= zero <= codes.max or zero % 1:
        raise UsageError(
            f"zero={written['zero']}: it must be a code, from {codes.min} to {codes.max}"
        )
    return float(scale), int(zero)
