"""Which statement of its author's would accept all that a kernel fails.

A kernel may fail only because it assumes something, or rounds more than its reference says. Then
the verdict names the options that say so. Each failing call is tried under them, so that is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from parity.core.assumptions import Assumptions
from parity.core.contract import Contract
from parity.core.format import BFLOAT16, TF32
from parity.core.grades import Symptom
from parity.core.scope import Scope
from parity.grading.screen import Screened

from .calling import Called
from .comparing import Compared, Comparing
from .layouts import NOT_DENSE
from .values import ValueKind, kind_of


@dataclass(frozen=True)
class _Failure:
    """What would accept the outputs of one scope."""

    assumption: str = ""
    """As `--assume` takes it."""
    largest_error: float = math.inf
    is_small: bool = False
    """That error is below the example's floor."""
    types: frozenset[str] = frozenset()
    """Those that it is as good as."""


class Remedies:
    """Of one kernel, in all its cells."""

    def __init__(self, comparing: Comparing, contract: Contract) -> None:
        self._comparing, self._contract = comparing, contract
        self._failures: dict[Scope, _Failure] = {}
        self._types = [TF32.name] if contract.is_default else []
        """Those that every failure so far is as good as, from the finest."""
        if self._types and BFLOAT16.name in comparing.reference.interface.dtypes.values():
            self._types.append(BFLOAT16.name)

    def add(self, called: Called, result: Compared, screened: Screened) -> None:
        """Notes what would accept one result of one call, if it fails."""
        failures = screened.failures
        if not failures.graded.impact.any():
            return
        assumption = _assumption_for(called, result)
        # Beside a NaN, the other rows may only show the errors that they show in every call.
        beside_nan = kind_of(called.sample.change) is ValueKind.NAN
        if beside_nan and any(self._is_as_good_as(t, called, result) for t in self._types):
            assumption = ""
        failure = _Failure(assumption)
        if not assumption and not result.symptom:
            errors = failures.graded.absolute[failures.graded.impact > 0]
            error = float(errors.max()) if np.isfinite(errors).all() else math.inf
            is_small = error <= self._comparing.usual_floor(result.expected.name)
            self._types = [t for t in self._types if self._is_as_good_as(t, called, result)]
            failure = _Failure("", error, is_small, frozenset(self._types))
        self._failures.update((scope, failure) for scope, _ in failures.by_scope())

    def is_accepted_as(self, name: str, scope: Scope) -> bool:
        """Whether these failing outputs are as good as the type of this name."""
        return name in self._failures.get(scope, _Failure()).types

    def accepting(self, scopes: Iterable[Scope]) -> tuple[str, ...]:
        """The flags to add to its contract, or none if no statement would accept these."""
        failures = [self._failures.get(scope, _Failure()) for scope in scopes]
        flags = Assumptions.read(f.assumption for f in failures if f.assumption).flags
        if not (others := [failure for failure in failures if not failure.assumption]):
            return flags
        if all(failure.is_small for failure in others) and self._contract.is_default:
            exponent = math.floor(math.log10(max(f.largest_error for f in others))) + 1
            return (*flags, f"--ignore-below=1e{exponent}")
        for name in self._types:
            if all(name in failure.types for failure in others):
                return (*flags, f"--as-good-as={name}")
        return ()

    def _is_as_good_as(self, name: str, called: Called, result: Compared) -> bool:
        contract = replace(self._contract, as_good_as=name)
        again = self._comparing.under(contract, called, result)
        return bool(again.cleared) or not again.screened().failures.graded.impact.any()


def _assumption_for(called: Called, result: Compared) -> str:
    """One under which this call would not be made, or not be at fault."""
    sample = result.expected.sample
    if result.symptom is Symptom.INPUT_ALTERED:
        name, answers = result.expected.name, chain.from_iterable(called.answers)
        answer = next(
            a for a in answers if a.sample.name == sample.name and name in a.outcome.altered
        )
        if name not in answer.outcome.overrun:
            return f"scratch={name}"
        return "dense" if answer.sample.when in NOT_DENSE else ""
    if sample.when in NOT_DENSE:
        return "dense"
    return "finite" if kind_of(sample.change) in (ValueKind.MASKED, ValueKind.NAN) else ""
