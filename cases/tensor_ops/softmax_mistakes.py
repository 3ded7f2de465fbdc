"""What goes wrong in a softmax. Each mistake is worked out in numpy, rounded as a kernel would."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from parity.core.format import BFLOAT16, FLOAT16, Floats, Format
from parity.core.mistake import Mistake, Observation

from .parts import half_sums
from .softmax_rows import valid

_NUDGE = 1e-4  # The step of a finite difference, and the largest shift that a log is blamed for.
_SUBTRACT = "subtract each row's maximum first"
_SELECT = "select: where(valid, x, -inf) before the softmax, and where(valid, y, 0) after it"

_Mistake = tuple[str, str, str, Floats]
"""A cause, its explanation and cure, and the log of the shares that it gives, axis last."""


def of_softmax(seen: Observation) -> Iterator[Mistake]:
    return _Softmax(seen, logs=False).mistakes()


def of_log_softmax(seen: Observation) -> Iterator[Mistake]:
    return _Softmax(seen, logs=True).mistakes()


def of_cross_entropy(seen: Observation) -> Iterator[Mistake]:
    return _CrossEntropy(seen).mistakes()


class _Softmax:
    """One observed call, worked out again with each mistake. `logs` is for log_softmax.

    Arrays have the op's axis last. `_raw` is x over the temperature, `_x` is that with -inf in the
    padding, and `_gaps` is that less each row's maximum.
    """

    def __init__(self, seen: Observation, *, logs: bool) -> None:
        self._seen, self._logs, self._fmt = seen, logs, seen.fmt
        self._axis, self._temperature = (seen.params[k] for k in ("axis", "temperature"))
        self._raw = self._turned(seen.tensors["x"]) / self._temperature
        self._valid = valid(self._raw, seen.tensors.get("lengths"), self._axis)
        self._x = np.where(self._valid, self._raw, -inf)
        self._gaps = self._x - self._x.max(-1, keepdims=True)

    def mistakes(self) -> Iterator[Mistake]:
        for find in (self._axes, self._masks, self._ranges, self._sums, self._shifts):
            for cause, explanation, cure, logs in find():
                rounding = find not in (self._axes, self._masks)
                yield Mistake(cause, explanation, cure, self._outputs(logs), rounding)
                if not self._valid.all():  # It may zero the padding afterwards.
                    zeroed = self._outputs(self._masked(logs))
                    yield Mistake(cause, explanation, cure, zeroed, rounding)
        yield from self._leaks()

    def _leaks(self) -> Iterator[Mistake]:
        """Faults of the padding that the outputs show, whatever formula made them."""
        ((name, got),) = self._seen.got.items()
        rows, padding = self._turned(got), np.where(self._valid, 0, self._raw)
        filled = (~self._valid & (rows != 0)).any(-1, keepdims=True)
        odd = ~(np.abs(padding) < 1e4 + np.abs(self._x.max(-1, keepdims=True)))
        spoilt = np.isnan(rows) & odd.any(-1, keepdims=True)
        for where, words in (
            (filled, "masked places are not 0"),
            (spoilt, "what lies in the padding turns the valid places to NaN"),
        ):
            if where.any():
                true = self._turned(self._outputs(self._masked(_logs(self._x)))[name])
                outputs = {name: self._turned(np.where(where, rows, true))}
                yield Mistake("mask_leak", words, _SELECT, outputs)

    def _axes(self) -> Iterator[_Mistake]:
        """The mistakes of reading a parameter wrongly: the axis, or the temperature."""
        x, cure = self._turned(self._x), "reduce along the axis that is asked for"
        asked = self._axis % x.ndim
        for axis in (*(other for other in range(x.ndim) if other != asked), None):
            where = "over the whole array" if axis is None else f"along axis {axis}"
            words = f"it normalises {where}, not along axis {asked}"
            yield "wrong_axis", words, cure, self._masked(self._turned(_logs(x, axis)))
        if (temperature := self._temperature) != 1:
            for power, words in ((1, "it ignores"), (2, "it multiplies by")):
                logs = self._masked(_logs(self._x * temperature**power))
                yield "temperature", f"{words} the temperature", "divide the logits by it", logs

    def _masks(self) -> Iterator[_Mistake]:
        """The usual ways to mask the padding that do not remove it."""
        if self._valid.all():
            return
        raw, inside, rounded = self._raw, self._valid, self._fmt.round
        longer = inside | np.roll(inside, 1, -1) | (np.arange(raw.shape[-1]) == 0)
        zeroed_after, zeroed_before = self._masked(_logs(raw)), _logs(raw * inside)
        logs_by_words = {
            "the lengths are ignored": _logs(raw),
            "one place of the padding is counted": _logs(np.where(longer, raw, -inf)),
            "the padding is zeroed after the softmax, so it still takes its share": zeroed_after,
            "the padding's logits are set to 0, so each still counts as exp(0)": zeroed_before,
        }
        for low in (-1e4, -1e9, -self._fmt.largest, -inf):
            added = np.where(inside, raw, rounded(raw + low))
            logs_by_words[f"{low:.3g} is added to the padding, which does not remove it"] = _logs(
                added
            )
            words = f"the padding is set to {low:.3g}, which can still get a share"
            if low == -inf:
                words = "the padding is set to -inf and not zeroed afterwards, so it can become NaN"
            logs_by_words[words] = _logs(np.where(inside, raw, low))
        for words, logs in logs_by_words.items():
            yield "mask_leak", words, _SELECT, logs
        words = "the padding counts towards the maximum, so that the valid places underflow"
        yield "mask_leak", words, _SELECT, self._naive(self._x - raw.max(-1, keepdims=True))

    def _ranges(self) -> Iterator[_Mistake]:
        """The mistakes that take exp, or a share, out of the type's range."""
        for fmt in self._seen.types:
            words = f"it takes exp of the logits as they are, which leaves {fmt.name}'s range"
            for logs in (self._naive(self._x, fmt), self._x - np.log(_total(self._x, fmt))):
                yield "no_max_subtraction", words, _SUBTRACT, logs
            words = "it subtracts the whole array's maximum, so that a lower row underflows"
            logs = self._naive(self._x - np.fmax.reduce(self._x, None), fmt)
            yield "no_max_subtraction", words, _SUBTRACT, logs
            if self._logs:
                words = f"it takes the log of a softmax, whose small shares {fmt.name} loses"
                logs = np.log(fmt.round(np.exp(_logs(self._x))))
                yield "log_of_softmax", words, "use x - max - log(sum(exp(x - max)))", logs

    def _sums(self) -> Iterator[_Mistake]:
        for half in (FLOAT16, BFLOAT16) if self._fmt.bits > 16 else (self._fmt,):
            words = f"the sum of the exponentials is kept in {half.name}"
            for total in self._half_sums(half, np.exp(self._gaps)):
                logs = self._masked(self._gaps - np.log(total))
                yield "half_precision_sum", words, "accumulate in float32", logs

    def _shifts(self) -> Iterator[_Mistake]:
        """The mistakes by which every log of a row is off by the same amount."""
        top, true = self._x.max(-1, keepdims=True), _logs(self._x)
        for fmt in self._seen.types:
            whole = fmt.round(top + fmt.round(np.log(np.exp(self._gaps).sum(-1, keepdims=True))))
            words = f"max + log(sum) is rounded to {fmt.name} before it is taken from x"
            cure = "subtract the maximum first, and then log(sum)"
            yield "cancellation", words, cure, self._x - whole
        if not self._logs:
            return
        ((name, got),) = self._seen.got.items()
        exact, moved = (self._turned(self._outputs(true + step)[name]) for step in (0, _NUDGE))
        usable = np.isfinite(exact) & np.isfinite(self._turned(got))
        slope = np.where(usable, (moved - exact) / _NUDGE, 0)
        weight = slope / np.where(usable, self._fmt.ulp(np.abs(exact) + 1), 1) ** 2
        errors = np.where(usable, self._turned(got) - exact, 0)
        shift = (weight * errors).sum(-1, keepdims=True) / (weight * slope).sum(-1, keepdims=True)
        if np.fmax.reduce(np.abs(shift), None, initial=0) <= _NUDGE:
            words = "the log of each row's sum is a little off, which shifts the whole row"
            cure = "use a log that is accurate to the type"
            yield "approximation", words, cure, true + np.nan_to_num(shift)

    def _half_sums(self, half: Format, terms: Floats) -> Iterator[Floats]:
        """The sums of `terms` that a kernel may get in the type `half`."""
        yield from half_sums(half, terms)
        if self._fmt.bits > 16 and "y" in self._seen.got:  # The outputs show the sum itself.
            top = np.fmax.reduce(self._turned(self._seen.got["y"]), -1, keepdims=True, initial=-inf)
            shown, true = np.exp(-top) if self._logs else 1 / top, terms.sum(-1, keepdims=True)
            # Any common factor of a row shows as some sum. It must be a value of the type, and
            # no further from the truth than a rounding for each term can take it.
            held = np.abs(half.round(shown) - shown) <= 8 * self._fmt.ulp(shown)
            near = np.abs(shown - true) <= terms.shape[-1] * half.ulp(true) / 2
            yield half.round(np.where(held & near & (shown >= 1), shown, true))

    def _naive(self, x: Floats, fmt: Format | None = None) -> Floats:
        """The logs of exp(x) / sum(exp(x)), with no maximum taken off, and rounded to `fmt`."""
        fmt = fmt or self._fmt
        logs: Floats = np.log(fmt.round(np.exp(x)) / _total(x, fmt))
        return logs

    def _masked(self, logs: Floats) -> Floats:
        return np.where(self._valid, logs, -inf)

    def _outputs(self, logs: Floats) -> dict[str, Floats]:
        """The op's outputs, from the logs of the shares that a mistake gives.

        A gradient is taken to be the usual one, from the mistaken output.
        """
        if self._seen.direction == "forward":
            return {"y": self._turned(logs if self._logs else np.exp(logs))}
        y, dy = np.exp(logs), self._turned(self._seen.tensors["dy"])
        if self._logs:
            dx = dy - y * dy.sum(-1, keepdims=True)
        else:
            dx = y * (dy - (y * dy).sum(-1, keepdims=True))
        return {"dx": self._turned(dx / self._temperature)}

    def _turned(self, array: Any) -> Floats:
        turned: Floats = array.swapaxes(self._axis, -1)
        return turned


class _CrossEntropy(_Softmax):
    """Cross-entropy, as a log_softmax of which each row's target is picked."""

    def __init__(self, seen: Observation) -> None:
        super().__init__(replace(seen, params={"axis": -1, "temperature": 1}), logs=True)

    def mistakes(self) -> Iterator[Mistake]:
        ((name, true),) = self._outputs(_logs(self._x)).items()
        words, cure = "it divides by the number of rows, as for a mean", "ask for no reduction"
        yield Mistake("variant", words, cure, {name: true / len(true)})
        spoilt = np.where((self._x[:, :8] == -inf).all(-1, keepdims=True), np.nan, _logs(self._x))
        words = "a row that begins with a block of -inf is NaN, as from exp(-inf - -inf)"
        cure = "start the running maximum at the lowest finite number"
        yield Mistake("indeterminate", words, cure, self._outputs(spoilt))
        for cause, explanation, cure, logs in (*self._ranges(), *self._sums()):
            yield Mistake(cause, explanation, cure, self._outputs(logs), rounding=True)

    def _half_sums(self, half: Format, terms: Floats) -> Iterator[Floats]:
        return half_sums(half, terms)

    def _outputs(self, logs: Floats) -> dict[str, Floats]:
        tensors = self._seen.tensors
        hot = np.arange(logs.shape[-1]) == tensors["target"][:, None]
        if self._seen.direction == "forward":
            return {"y": -logs[hot]}
        return {"dx": tensors["dy"][:, None] * (np.exp(logs) - hot)}


def _logs(x: Floats, axis: int | None = -1) -> Floats:
    """log_softmax in float64."""
    gaps = x - x.max(axis, keepdims=True)
    logs: Floats = gaps - np.log(np.exp(gaps).sum(axis, keepdims=True))
    return logs


def _total(x: Floats, fmt: Format) -> Floats:
    """The sum of each row's exponentials. They and it are rounded to `fmt`."""
    return fmt.round(fmt.round(np.exp(x)).sum(-1, keepdims=True))
