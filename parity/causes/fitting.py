"""Finds the numbers with which a formula comes nearest to a kernel's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from parity.core.format import FLOAT32, Floats

from .evidence import Evidence

_POINTS, _ROUNDS = 256, 30


def fitted(
    e: Evidence, model: Callable[[Floats, Sequence[float]], Floats], start: Sequence[float]
) -> list[float]:
    """Least absolute misfit over the core, with each number as short as the fit allows.

    It is Gauss-Newton, reweighted so that a jump or a second fault cannot pull the result.
    """
    at = np.flatnonzero(e.core & np.isfinite(e.got))
    at = at[:: at.size // _POINTS + 1]
    x, got = e.x[at], e.got[at]
    unit = e.fmt.ulp(got) + e.fmt.ulp(np.minimum(np.abs(x), 1)) / 4

    def residuals(numbers: Floats) -> Floats:
        misses: Floats = np.nan_to_num((got - model(x, numbers.tolist())) / unit, nan=1e30)
        return np.clip(misses, -1e30, 1e30)

    def cost(numbers: Floats) -> float:
        return float(np.abs(residuals(numbers)).sum())

    numbers = np.array(start, float)
    least = cost(numbers)
    for done in range(_ROUNDS):
        misses, nudges = residuals(numbers), 1e-6 * np.maximum(np.abs(numbers), 1e-3)
        slopes = np.array([misses - residuals(numbers + one) for one in np.diag(nudges)]).T / nudges
        # At first all points count alike, or those that happen to fit would hold the start.
        floor = max(1.0, np.abs(misses).mean() / 30**done)
        weights = np.maximum(np.abs(misses), floor) ** -0.5
        step = np.linalg.lstsq(slopes * weights[:, None], misses * weights, rcond=None)[0]
        best, tried = min((cost(numbers + part * step), part) for part in (2, 1, 0.25))
        stalled = not best < 0.99 * least
        if best < least:
            numbers, least = numbers + tried * step, best
        if stalled and (done > 1 or floor == 1):
            break
    for index in np.argsort(-np.abs(numbers)):
        decimals = [float(f"{numbers[index]:.{digits}g}") for digits in range(1, 16)]
        for short in (start[index], 0.0, *decimals[:8], FLOAT32.round(start[index]), *decimals[8:]):
            trial = numbers.copy()
            trial[index] = short
            if cost(trial) <= 1.1 * least + 0.01 * x.size:
                numbers = trial
                break
    if e.fmt.bits <= 32:  # The kernel's constant was itself rounded from what was typed.
        typed = [float(FLOAT32.text(number)) for number in FLOAT32.round(numbers)]
        numbers = np.where(numbers == start, numbers, typed)
    return [float(number) for number in numbers]
