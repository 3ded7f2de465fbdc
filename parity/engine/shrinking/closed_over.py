"""Notices a kernel that may differ only because its reference closes over one of the sizes.

A test's reference often has `D ** -0.5` or `range(0, T, 64)`, and is then right at one length only.
That size is not held unasked: the integer may as well be a block or a window that the example
happens to fill, and a kernel that ignores it would pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from parity.core.results import Finding
from parity.grading.neighbours import CallInputs, Neighbours

from .search import Search


@np.errstate(all="ignore")
def cure_for_a_closure(lead: Finding, neighbours: Neighbours, integers: Mapping[str, int]) -> str:
    """What to do if the fault starts beyond one of the `integers` that the reference reads."""
    for name, value in integers.items():
        for size, length in neighbours.example_sizes.items():
            if length == value and _is_right_only_at(Search(neighbours, lead), size, length):
                return (
                    f"the reference reads {name} = {value:,} at every {size}; "
                    "if that stands for the size, take it from a tensor's shape; "
                    f"or say --hold {size}"
                )
    return ""


def _is_right_only_at(search: Search, size: str, length: int) -> bool:
    """Whether ordinary values pass at this length and fail at twice it. A ragged fault does not."""
    calls = search.calls

    def at(length: int) -> CallInputs:
        places = np.arange(length) % calls.first.sizes[size]
        return calls.ordinary(calls.taken(calls.first, size, places))

    with suppress(ValueError, IndexError):  # Shapes that do not fit must not cost the verdict.
        return size in calls.axes and search.passes(at(length)) and search.fails(at(2 * length))
    return False
