"""The smallest call on which a kernel and its reference both give NaN."""

from __future__ import annotations

import numpy as np

from parity.grading.neighbours import CallInputs, Neighbours

from .search import Budget, in_words
from .shrinker import plainest, smallest

_MAX_CALLS = 16  # The kernel may well pass, and each new shape may make it compile.


class _BothNan(Budget):
    """A search for the calls in which an output and its truth are both NaN."""

    def fails(self, inputs: CallInputs) -> bool:
        if (screened := self.graded(inputs)) is None:
            return False
        return bool((np.isnan(screened.got) & np.isnan(screened.expected.truth.value)).any())


@np.errstate(all="ignore")
def smallest_with_nan(neighbours: Neighbours) -> str:
    """The inputs of the smallest such call, in words. `neighbours.first` must be such a call."""
    search = _BothNan(neighbours, _MAX_CALLS)
    small, _ = smallest(search)
    plain = plainest(search.afresh(), small)
    return in_words(plain, neighbours.numbers(plain))
