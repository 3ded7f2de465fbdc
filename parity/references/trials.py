"""Has the reference's worker make mistakes on a witness's call, and counts what that costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .mistake_messages import TapeMistake
from .reference import NotTaken, Reference
from .remedies import Remedies
from .witness import Agreement, CauseWitness, Prediction

_MOST_VALUES_AT_ONCE = 1 << 20  # in the predictions of one reply
_COST_OF_AN_OUTPUT = 10  # It is sent, rounded and compared.
_ROUNDINGS = ("narrow_precision", "half_precision_sum")


class Trials:
    """Of one kernel on one cell. Costs are in values, so the same runs are made on any machine."""

    def __init__(self, reference: Reference, remedies: Remedies) -> None:
        self._reference, self._remedies = reference, remedies
        self.spent = 0

    def possible(self, witness: CauseWitness) -> tuple[Sequence[TapeMistake], int]:
        """The mistakes that could be made on a call, and what trying one costs."""
        try:
            found = self._reference.possible_mistakes(witness.sample, list(witness.results))
        except NotTaken:
            return (), 1
        return found.mistakes, found.cost + _cost_of_comparing(witness)

    def predictions(
        self, witness: CauseWitness, mistakes: Sequence[TapeMistake]
    ) -> Iterator[Prediction | None]:
        at_once = max(_MOST_VALUES_AT_ONCE // max(witness.size, 1), 1)
        for start in range(0, len(mistakes), at_once):
            batch = mistakes[start : start + at_once]
            try:
                reply = self._reference.with_mistakes(witness.sample, list(witness.results), batch)
            except NotTaken:
                yield from [None] * len(batch)
                continue
            self.spent += len(batch) * (reply.cost + _cost_of_comparing(witness))
            yield from reply.results

    def agreements(self, witness: CauseWitness, mistakes: Sequence[TapeMistake]) -> list[Agreement]:
        """A mistake agrees in part only if the kernel is as good as that mistake would make it."""
        agreements = []
        for mistake, prediction in zip(mistakes, self.predictions(witness, mistakes), strict=True):
            agreement = witness.agreement(prediction, is_a_rounding=mistake.cause in _ROUNDINGS)
            if agreement is Agreement.IN_PART and not self._is_as_good_as(mistake, witness):
                agreement = Agreement.NONE
            agreements.append(agreement)
        return agreements

    def _is_as_good_as(self, mistake: TapeMistake, witness: CauseWitness) -> bool:
        return all(self._remedies.is_accepted_as(mistake.as_good_as, s) for s in witness.scopes)


def _cost_of_comparing(witness: CauseWitness) -> int:
    return _COST_OF_AN_OUTPUT * sum(result.truth.size for result in witness.results.values())
