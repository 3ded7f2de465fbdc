"""Names a fused kernel's fault after the usual mistake that predicts its outputs.

Every mistake that the reference's tape allows is tried on one small failing call. Those that give
its outputs are suspects, and are tried on a panel of other calls, failing and passing. A finding
gets the suspect that does best there, if that gives the finding's own call too and no suspect with
another meaning does as well. Nothing is run until a finding asks for its cause.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.causes.naming import Cause
from parity.core.scope import Scope
from parity.grading.screen import Screened

from . import constants
from .comparing import Compared, ResultKey
from .messages import IGNORED_NUMBER, IGNORED_UPSTREAM
from .mistake_messages import TapeMistake
from .reference import Reference
from .remedies import Remedies
from .trials import Trials
from .witness import Agreement, CauseWitness, WitnessedResult

_BUDGET = 1 << 29
"""In values, for the searches of one cell. It is about a second's work."""
_SHARE_FOR_SUSPECTS = 0.75  # of what is left of it. The rest is for the panel.
_FEWEST_TRIED = 4  # However long the tape, as each failing call has had more reruns than that.
_MOST_SEARCHES = 2  # A kernel may have two faults, or the first call may be too plain to tell.
_AMPLE_EVIDENCE, _LEAST_EVIDENCE = 32, 6  # distinct failing numbers: in one call, and in all
_MOST_SUSPECTS = 48  # A call that more agree with is too plain to tell anything.
_FAILING_IN_A_PANEL, _PASSING_IN_A_PANEL = 10, 6
_SMALL = 1 << 17  # values. Larger calls join a panel only for want of others.
_MOST_PLACES = 2  # A cause that could lie at more lines leads to none of them.


@dataclass(eq=False)
class _Suspect:
    """A mistake that gave the outputs of one call, and how it fared on the panel."""

    mistake: TapeMistake
    agreements: dict[CauseWitness, Agreement] = field(default_factory=dict)
    score: tuple[int, ...] = ()
    """Of two suspects, that with the greater explains the kernel better."""
    is_conditional: bool = False
    """Whether the kernel passes some call that the mistake would fail."""


class FusedCauses:
    """Of one kernel on one cell. Calls are added, and then their findings ask; that may repeat."""

    def __init__(self, reference: Reference, remedies: Remedies) -> None:
        self._trials, self._remedies = Trials(reference, remedies), remedies
        self._failing: list[CauseWitness] = []
        self._passing: list[CauseWitness] = []
        self._confirmed: list[_Suspect] = []
        """The best first."""
        self._has_searched = False

    def add(
        self, graded: Mapping[ResultKey, Compared], screened: Mapping[ResultKey, Screened]
    ) -> None:
        """Keeps one sample's calls as evidence, and drops those whose findings have asked."""
        if self._has_searched:
            self._failing, self._has_searched = [], False
            for suspect in self._confirmed:
                suspect.agreements.clear()
        calls: dict[str, dict[str, WitnessedResult]] = {}
        for key, result in graded.items():
            if not result.symptom and not result.is_echo:
                case, name, _ = key
                calls.setdefault(case, {})[name] = WitnessedResult(result, screened.get(key))
        for witness in map(CauseWitness, calls.values()):
            if witness.scopes:
                self._failing.append(witness)
            elif len(self._passing) < _PASSING_IN_A_PANEL and witness.size <= _SMALL:
                self._passing.append(witness)

    @np.errstate(all="ignore")
    def cause_of(self, scope: Scope) -> Cause | None:
        witness = next((w for w in self._failing if scope in w.scopes), None)
        if witness is None:
            return None
        if not self._has_searched:
            self._has_searched = True
            self._search()
        best: list[_Suspect] = []
        for suspect in self._confirmed:
            if best and suspect.score < best[0].score:
                break
            if self._accounts_for(suspect, witness, scope):
                best.append(suspect)
        return _cause(best) if best else None

    def _accounts_for(self, suspect: _Suspect, witness: CauseWitness, scope: Scope) -> bool:
        """Whether it gives a finding's call. The best are tried on it even beyond the budget."""
        is_the_best = suspect.score == self._confirmed[0].score
        if is_the_best and self._remedies.is_accepted_as(suspect.mistake.as_good_as, scope):
            return True
        if is_the_best or self._trials.spent < _BUDGET:
            self._try([suspect], witness)
        return suspect.agreements.get(witness) is Agreement.WHOLE

    def _search(self) -> None:
        """Adds to the confirmed suspects, from the calls that those do not explain."""
        telling = [w for w in self._failing if w.evidence and w.sample.when in ("", "mode")]
        panel, suspects = _panel_of(telling), [_Suspect(s.mistake) for s in self._confirmed]
        unexplained = [witness for witness in telling if not witness.sample.tiling]
        for _ in range(_MOST_SEARCHES):
            if not unexplained or self._trials.spent >= _BUDGET:
                break
            first = min(unexplained, key=_fitness_to_search)
            panel = [first, *(witness for witness in panel if witness is not first)]
            known = {suspect.mistake for suspect in suspects}
            suspects += [_Suspect(m) for m in self._agreeing_with(first) if m not in known]
            self._confirmed = self._confirmed_among(suspects, panel)
            unexplained = [w for w in panel[1:] if not w.sample.tiling and self._is_unexplained(w)]

    def _is_unexplained(self, witness: CauseWitness) -> bool:
        agreements = (s.agreements.get(witness) for s in self._confirmed)
        return all(agreement is Agreement.NONE for agreement in agreements)

    def _agreeing_with(self, witness: CauseWitness) -> list[TapeMistake]:
        """The mistakes that give one call's outputs, of as many as the budget allows."""
        trials = self._trials
        possible, cost = trials.possible(witness)
        limit = trials.spent + _SHARE_FOR_SUSPECTS * (_BUDGET - trials.spent)
        affordable = max(int(limit - trials.spent) // cost, _FEWEST_TRIED)
        tried = [mistake for mistake in possible if mistake.constant is None][:affordable]
        agreements = zip(tried, trials.agreements(witness, tried), strict=True)
        agreeing = [mistake for mistake, agreement in agreements if agreement is not Agreement.NONE]
        refitted: list[TapeMistake] = []
        for mistake in (mistake for mistake in possible if mistake.constant is not None):
            if trials.spent > limit:  # A constant that was not fitted might have been a rival.
                refitted = []
                break
            refitted += constants.fitted(trials, witness, mistake)
        if len(agreeing) > _MOST_SUSPECTS:
            return []
        return agreeing + (refitted if len(refitted) <= _MOST_SUSPECTS else [])

    def _confirmed_among(
        self, suspects: Sequence[_Suspect], panel: Sequence[CauseWitness]
    ) -> list[_Suspect]:
        """Tries the suspects on the panel, as far as the budget goes; the best come first."""
        failing: list[CauseWitness] = []
        passing: list[CauseWitness] = []
        for witness in panel:
            if len(failing) < 2 or self._trials.spent < _BUDGET:
                self._try(suspects, witness)
                failing.append(witness)
        confirmed = [suspect for suspect in suspects if _is_confirmed(suspect, failing)]
        for witness in self._passing:
            if not passing or self._trials.spent < _BUDGET:
                self._try(confirmed, witness)
                passing.append(witness)
        for suspect in confirmed:
            on_failing = [suspect.agreements[witness] for witness in failing]
            refuted = [suspect.agreements[witness] for witness in passing].count(Agreement.NONE)
            whole, in_part = on_failing.count(Agreement.WHOLE), on_failing.count(Agreement.IN_PART)
            suspect.score = whole, -refuted, in_part, -_rank_among_equals(suspect.mistake)
            suspect.is_conditional = refuted > 0 and not suspect.mistake.as_good_as
        return _best_of_each(confirmed)

    def _try(self, suspects: Sequence[_Suspect], witness: CauseWitness) -> None:
        untried = [suspect for suspect in suspects if witness not in suspect.agreements]
        agreements = self._trials.agreements(witness, [suspect.mistake for suspect in untried])
        for suspect, agreement in zip(untried, agreements, strict=True):
            suspect.agreements[witness] = agreement


def _fitness_to_search(witness: CauseWitness) -> tuple[int, bool, int]:
    """Least for a small call of ordinary values that has many failing outputs."""
    return -min(witness.evidence, _AMPLE_EVIDENCE), bool(witness.sample.change), witness.size


def _panel_of(failing: Sequence[CauseWitness]) -> list[CauseWitness]:
    """Small calls from all over the plan, so that they differ in their shapes and values."""
    small = [witness for witness in failing if witness.size <= _SMALL]
    if len(small) < 2:
        return sorted(failing, key=lambda witness: witness.size)[:2]
    places = np.linspace(0, len(small) - 1, _FAILING_IN_A_PANEL).round().astype(int)
    return [small[place] for place in np.unique(places)]


def _is_confirmed(suspect: _Suspect, panel: Sequence[CauseWitness]) -> bool:
    """Whether it gives half of the failing calls, and another than the one that it was found on.

    A fitted constant could give a single call by chance, so that needs two even if only one fails.
    """
    agreeing = [witness for witness in panel if suspect.agreements[witness] is not Agreement.NONE]
    fewest = min(len(panel), 2) if suspect.mistake.constant is None else 2
    has_evidence = sum(witness.evidence for witness in agreeing) >= _LEAST_EVIDENCE
    return has_evidence and len(agreeing) >= max(fewest, len(panel) / 2)


def _rank_among_equals(mistake: TapeMistake) -> int:
    """Of mistakes that give the same outputs in every call, the lowest says it most plainly.

    What is ignored may also be a step that is left out, and TF32 has float16's bits. A
    step that is left out is also a constant of 0 or 1.
    """
    if mistake.kind in (IGNORED_NUMBER, IGNORED_UPSTREAM) or mistake.as_good_as:
        return 0
    return 1 if mistake.constant is None else 2


def _cause(best: Sequence[_Suspect]) -> Cause | None:
    """What the suspects that do equally well have in common. None if they are rivals."""
    mistakes = [suspect.mistake for suspect in best]
    first = mistakes[0]
    lines = list(dict.fromkeys(mistake.line for mistake in mistakes if mistake.line))
    if any(mistake.words != first.words for mistake in mistakes) or len(lines) > _MOST_PLACES:
        return None
    place = " or ".join(lines)
    if all(mistake.is_backward for mistake in mistakes):
        place = f" in the backward pass of {place}" if place else " in its backward pass"
    elif place:
        place = f" at {place}"
    if len(lines) == 1 and first.source:
        place += f": {first.source}"
    lead = "in some calls it behaves" if best[0].is_conditional else "behaves"
    return Cause(first.cause, f"{lead} like the reference {first.words}{place}", first.cure)


def _best_of_each(suspects: Sequence[_Suspect]) -> list[_Suspect]:
    """One form of each mistake, the best first. Of a constant's fits, the shortest comes first."""
    best: dict[tuple[str, str, str], _Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: suspect.score, reverse=True):
        mistake = suspect.mistake
        meaning = mistake.words if mistake.constant is None else mistake.variant
        best.setdefault((mistake.kind, mistake.site, meaning), suspect)
    return list(best.values())
