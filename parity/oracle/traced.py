"""The oracle of a user's reference: its trace in float64, and what its own steps may lose."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.core.dtypes import find_format
from parity.core.format import Floats, Format, Indices, Mask
from parity.core.grades import IMPRECISE_ALLOWANCES, Note
from parity.core.impact import NEGLIGIBLE
from parity.core.results import Place
from parity.core.rule import Rule
from parity.core.sample import Sample

from .expected import Excuse, Expected
from .truth import Truth

RUNS, _MORE_RUNS = 8, 32
_HOPELESS = 8  # So many allowances are beyond what more runs could show.
_FEWEST_CODES, _MOST_BIAS = 1024, 0.3


@dataclass(frozen=True)
class Bound:
    """One output of the reference."""

    truth: NDArray[Any]
    lost: NDArray[Any]
    """What its steps may lose, before the last rounding."""
    is_off: Mask
    """Where the reference as written is not finite, or loses more."""
    coarse: bool
    """Some step is in 16 bits or fewer."""
    ties: bool

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, fmt: Format, truth: Floats, lost: Floats, got: Floats, **rest: bool) -> Bound:
        is_off = ~(np.abs(got - truth) <= lost + _own_rounding(fmt) * fmt.ulp(truth))
        is_off |= np.isinf(lost) & (not fmt.is_integer)  # A rerun was not finite.
        is_off &= ~(np.isinf(truth) & (got == truth))
        kept = np.float32 if fmt.bits <= 16 else np.float64
        return cls(
            truth.astype(kept).ravel(),
            lost.astype(kept if fmt.bits > 32 else "f4").ravel(),
            is_off.ravel(),
            **rest,
        )


def _own_rounding(fmt: Format) -> float:
    """In ULP. A code of float8 or an integer may be off only near a boundary."""
    return 0 if fmt.is_integer else {8: 0.5, 16: 1}.get(fmt.bits, 4)


class ByReference(Expected):
    """A few runs make the allowance. Where an output exceeds it, more runs may widen it."""

    def __init__(
        self,
        rule: Rule,
        sample: Sample,
        bounds: Callable[[int], Mapping[str, Bound]],
        lead: str,
        *,
        is_masked: bool,
        is_example: bool,
    ) -> None:
        self.rule, self.sample, self._bounds = replace(rule, sample=sample), sample, bounds
        self._lead, self._is_masked, self.is_example = lead, is_masked, is_example

    @cached_property
    def x(self) -> Floats:  # type: ignore[override]
        """The first input where an output has its shape, and else the place in a row."""
        x = self._input(self._lead)
        shapes = self.sample.outputs.items()
        return self.flat(
            {
                k: x if s == x.shape else np.arange(s[-1], dtype=float) if s else 0.0
                for k, s in shapes
            }
        )

    @cached_property
    @np.errstate(all="ignore")
    def truth(self) -> Truth:  # type: ignore[override]
        value, none = self._joined("truth"), np.broadcast_to(0.0, self.sample.size)
        return Truth(value, none, self.rule.out.ulp(value), none, none)

    @property
    def ordinary(self) -> Mask:  # type: ignore[override]
        return np.broadcast_to(True, self.sample.size)

    def forget(self) -> None:
        for name in ("x", "truth", "allowance", "rounded", "binned_by", "undefined"):
            vars(self).pop(name, None)

    @np.errstate(all="ignore")
    def allowance_for(self, got: Floats, at: Indices) -> tuple[Floats, Floats]:
        absolute, ulps = (part[at] for part in self.allowance)
        truth, own = self.truth[at], self._bounds(RUNS)[next(iter(self.sample.outputs))]
        errors = np.where(self._is_excused[at], 0, np.abs(got - truth.value))
        is_hopeless = not (errors <= _HOPELESS * absolute).all() and not own.ties
        if is_hopeless or not (errors > absolute).any() or self.rule.contract.tolerance_flags:
            return absolute, ulps
        more = np.nan_to_num(
            self._joined("lost", _MORE_RUNS)[at] - self._joined("lost")[at], posinf=np.inf
        )
        return absolute + np.maximum(more, 0), ulps + np.maximum(more, 0) / truth.ulp

    def tolerable(self, at: Indices) -> Floats:
        """One more rounding to a 16-bit result; or four allowances, if no step has so few bits."""
        out, allowance = self.rule.out, self.allowance[0][at]
        if (
            out.bits >= 32
            and not out.is_integer
            and not self._bounds(RUNS)[next(iter(self.sample.outputs))].coarse
        ):
            return np.maximum(IMPRECISE_ALLOWANCES * allowance, NEGLIGIBLE)
        return np.maximum(allowance + (out.bits == 16) * self.truth.ulp[at] / 2, NEGLIGIBLE)

    def size_around(self, at: Indices) -> Floats:
        sizes = self.sample.shaped(np.nan_to_num(np.abs(self.truth.value), posinf=0))
        most = self.flat({name: size.max(initial=0) for name, size in sizes.items()})[at]
        return np.where(most > 1e-30, np.minimum(most, 1), 1)

    def needs_sign(self, at: Indices) -> Mask:
        return np.zeros(at.size, bool)

    def may_all_flush(self) -> bool:
        return not self.rule.out.has_short_range

    def excuses(self, at: Indices) -> Iterator[Excuse]:
        yield Excuse(
            Note.BEYOND_THE_REFERENCE, self._is_excused[at], (-math.inf, math.inf), nan=True
        )

    def free(self) -> bool:
        return False

    def biased(self, got: Floats) -> Indices:
        """Codes that are each near a boundary, but nearly all off to one side."""
        out, none = self.rule.out, np.zeros(0, np.intp)
        if (
            not (self.is_example and (out.is_integer or out.bits == 8))
            or self.rule.contract.tolerance_flags
        ):
            return none
        t = self.truth.value
        at = np.flatnonzero(
            (t != 0) & np.isfinite(got) & ~self._is_excused & np.isfinite(self.allowance[0])
        )
        errors = (got[at] - t[at]) / self.truth.ulp[at]
        for side in (np.sign(t[at]), 1) if at.size >= _FEWEST_CODES else ():
            if abs(bias := np.mean(errors * side)) > _MOST_BIAS:
                return np.extract(errors * side * np.sign(bias) > 0.5, at)
        return none

    def stand_ins(self, earlier: Expected) -> dict[str, Callable[[], bool]]:
        @np.errstate(all="ignore")
        def passes(outputs: Mapping[str, Floats]) -> bool:
            errors = np.abs(self.flat(outputs) - self.truth.value)
            limits = (
                self.allowance[0]
                if self.rule.contract.tolerance_flags
                else self.tolerable(np.arange(errors.size))
            )
            return bool(((errors <= limits) | self._is_excused).all())

        def of_input(name: str) -> bool:
            x = self._input(name)
            fits = all(shape == x.shape for shape in self.sample.outputs.values())
            return fits and passes(dict.fromkeys(self.sample.outputs, x))

        inputs = [
            name
            for name, dtype in self._types.items()
            if "float" in dtype and name in self.sample.tensors
        ]
        found: dict[str, Callable[[], bool]] = {
            "zeros": partial(passes, dict.fromkeys(self.sample.outputs, np.zeros(()))),
            **{f"a copy of {name}": partial(of_input, name) for name in inputs},
        }
        if earlier is not self:
            found["another case's outputs"] = lambda: passes(
                earlier.sample.shaped(earlier.truth.value)
            )
        return found

    @np.errstate(all="ignore")
    def sharpness(self) -> float | None:
        """A relative error of so much would fail a tenth of the outputs, in each that is not 0."""
        if self.rule.out.is_integer:
            return None
        every, t = np.arange(self.sample.size), np.abs(self.truth.value)
        limits = self.allowance[0] if self.rule.contract.tolerance_flags else self.tolerable(every)
        shares = self.sample.shaped(np.where(self._is_excused | ~(t > 0), np.nan, limits / t))
        found = [
            np.nanquantile(own, 0.1, method="lower")
            for own in shares.values()
            if np.isfinite(own).any()
        ]
        return float(max(found)) if found else None

    def digits(self, at: int, reading: int = 0) -> str:
        name, _ = self.sample.locate(at)
        return str(self._bounds(RUNS)[name].truth[at - self.sample.parts[name].start])

    def place(self, at: int) -> Place:
        name, index = self.sample.locate(at)
        is_alike = self.sample.outputs[name] == self.sample.tensors[self._lead].shape
        return Place(
            self.sample.name, name, index, self.sample.about, self._lead if is_alike else "column"
        )

    @property
    def _types(self) -> Mapping[str, str]:
        types: Mapping[str, str] = self.rule.cell.tensor_op.call_form(self.rule.cell)["types"]
        return types

    @cached_property
    def _is_excused(self) -> Mask:
        """An infinity that comes of the example's own mask is due."""
        truth = self._joined("truth")
        is_off = self._joined("is_off") > 0
        excused: Mask = is_off | (np.isinf(truth) & self._is_masked)
        return excused

    def _input(self, name: str) -> Floats:
        return find_format(self._types[name]).unpack(self.sample.tensors[name])

    def _joined(self, part: str, runs: int = RUNS) -> Floats:
        bounds = self._bounds(runs)
        return np.concatenate(
            [getattr(bounds[name], part) for name in self.sample.outputs], dtype=float
        )

    def _by_default(self) -> tuple[Floats, Floats]:
        ulps, own = self.truth.ulp, self.rule.contract.ulps
        absolute = self._joined("lost") + ulps * (
            _own_rounding(self.rule.out) if own is None else own
        )
        return absolute, absolute / ulps
