"""Inputs, outputs, errors and shares as text, each with the digits that it needs."""

from __future__ import annotations

import math
from decimal import Decimal

from parity.core.dtypes import find_format
from parity.core.results import CellKey, Point, Scope
from parity.core.results.findings import LAST_INDEX

MANY_ULP = 1000
"""From here up, an error is told by its absolute size, or in ULP with an exponent."""
USUAL_DIGITS, FLOAT64_DIGITS = 7, 17  # Seventeen digits name any float64 exactly.
_LONGEST_EXPONENT = 5  # In characters. With a longer one, only the power of ten is told.


def x_text(x: float, cell: CellKey) -> str:
    """An input, with enough digits to name it exactly in the cell's type."""
    return find_format(cell.dtype).text(x)


def position_text(point: Point, cell: CellKey) -> str:
    """A point's x: exact if it is an input, and short if it is another of the op's variables."""
    is_input = point.place is None or point.place.variable == "x"
    return x_text(point.x, cell) if is_input else f"{point.x:g}"


def where_text(point: Point, cell: CellKey) -> str:
    """As in "x = -20", or for a tensor op "y[0, 3], in the case 'one row' (x = -20)"."""
    if point.place is None:
        return f"x = {x_text(point.x, cell)}"
    value = variable_text(point, cell)
    return f"{point.place} ({value})" if value else str(point.place)


def variable_text(point: Point, cell: CellKey) -> str:
    """As in "x = -20". Empty for an output that no one input value goes with, as a row's loss."""
    variable = point.place.variable if point.place else "x"
    return "" if variable == LAST_INDEX else f"{variable} = {position_text(point, cell)}"


def region_text(region: tuple[float, float], cell: CellKey) -> str:
    """As in "from -20 to -17", or "at 3"."""
    low, high = ("nan" if math.isnan(end) else x_text(end, cell) for end in region)
    return f"at {low}" if low == high else f"from {low} to {high}"


def entry_text(symptom: str, region: tuple[float, float], cell: CellKey) -> str:
    """A baseline entry in words. `symptom` may end in @scope."""
    word, _, written_scope = symptom.partition("@")
    scope = Scope.read(written_scope)
    if not scope.case:
        return f"{symptom} {region_text(region, cell)}"
    if scope.when:
        word = f"{word}@{scope.when}"
    return f"{word} in {scope.output} of {scope.case}"


def digits_for(*points: Point) -> int:
    """Seven digits, or as many more as it takes for each point's error to show."""
    needed = [
        2 + math.ceil(math.log10(abs(point.got)) - math.log10(point.absolute))
        for point in points
        if point.grade != "accurate" and point.got and 0 < point.absolute < math.inf
    ]
    return min(FLOAT64_DIGITS, max([USUAL_DIGITS, *needed]))


def truth_text(truth: str, digits: int) -> str:
    """A true value rounded to `digits`. It comes as text, as it may lie beyond float64's range."""
    value = float(truth)
    mantissa, _, exponent = truth.partition("e")
    fits_a_float = not exponent or 1e-300 < abs(value) < math.inf
    if fits_a_float:
        return f"{value:.{digits}g}"
    if len(exponent) > _LONGEST_EXPONENT:
        sign = "-" if truth.startswith("-") else ""
        return f"{sign}10^({Decimal(exponent):.2g})".replace("e+", "e")
    return f"{Decimal(mantissa):.{digits}g}e{exponent}"


def error_texts(point: Point) -> tuple[str, str]:
    """The error in ULP and as an absolute value. Both are dashes if it has no size."""
    if math.isinf(point.ulp):
        return "-", "-"
    ulp = f"{point.ulp:.2f}" if point.ulp < MANY_ULP else f"{point.ulp:.1e}"
    return ulp, rough(point.absolute)


def rough(size: float) -> str:
    """A size with two digits; but in full from 10 up to a million, where "8e+02" reads badly."""
    return f"{size:,.0f}" if 10 <= size < 1e6 else f"{size:.2g}"


def short(number: float) -> str:
    """A number in few characters: 0.25, 1234 or 1.2e7."""
    if 100 <= number < 1e4:
        return f"{number:.0f}"
    return f"{number:.2g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def whole_percent(share: float) -> str:
    return f"{100 * share:.0f}%"


def percent(share: float) -> str:
    """A percentage with two digits. A share below 0.01%, or from 100% up, is a plain number."""
    return f"{100 * share:.2g}%" if 1e-4 <= share < 1 else f"{share:.1g}"


def ratio(count: int, total: int) -> str:
    """`count` as a percentage of `total`, with three digits."""
    return f"{100 * count / total:.3g}%"
