"""Whether each result could have failed at all. If one could not, a pass says nothing of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from parity.core.format import Floats

from .cells import format_of
from .coverage import MOSTLY, mostly_excused
from .expected import ByReference
from .messages import FusedSample, Interface

_ANOTHER_CASE = "another case's outputs"
_MOST_DISPUTED = 0.1  # of the example's outputs. Torch's own operator may be off in a few.
_CANCELLED = 1e-6  # A truth below this share of its allowance is zero, but for float64's own error.


class Blindness:
    """A stand-in is an answer that takes no work: zeros, an input, or another call's outputs."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._passing: dict[str, list[str]] = {}
        """For each result, the stand-ins that would have passed in every call so far."""
        self._example: dict[str, ByReference] = {}
        self._on_the_example: dict[str, list[str]] = {}
        self._compared: set[str] = set()  # the results that had another call of the example's shape

    def add_example(self, expected: ByReference) -> None:
        """With its whole allowance."""
        name, self._example[expected.name] = expected.name, expected
        passing = [words for words, got in self._stand_ins(expected) if expected.would_pass(got)]
        self._on_the_example[name], self._passing[name] = passing, [*passing, _ANOTHER_CASE]

    def is_in_doubt(self, name: str) -> bool:
        """Whether a stand-in passed on the example, so that other calls need their reruns too."""
        return any(words != _ANOTHER_CASE for words in self._passing.get(name, ()))

    def add(self, expected: ByReference) -> None:
        name = expected.name
        if not self._passing.get(name):
            return
        stand_ins = dict(self._stand_ins(expected))
        example = self._example[name]
        is_as_large = example.bound.truth.size == expected.bound.truth.size
        if is_as_large and not _have_the_same_inputs(
            example.sample, expected.sample, self._interface
        ):
            stand_ins[_ANOTHER_CASE] = example.bound.truth
            self._compared.add(name)
        self._passing[name] = [
            words
            for words in self._passing[name]
            if words not in stand_ins or expected.would_pass(stand_ins[words])
        ]

    def sharpness(self, names: Iterable[str]) -> float | None:
        """The least relative error that would fail on the example, in the bluntest of these."""
        each = (self._example[name].sharpness() for name in names if name in self._example)
        return max((share for share in each if share is not None), default=None)

    def loose(self, name: str) -> list[str]:
        """The stand-ins that would pass on the example."""
        return self._on_the_example.get(name, [])

    def disagreement(self, name: str) -> str:
        """Why no verdict on this result could be trusted, not even a failure. Or empty."""
        if (example := self._example.get(name)) and example.is_disputed.mean() > _MOST_DISPUTED:
            return (
                f"the reference's own {name} is far from its replay in float64, so the truth is in "
                "doubt: spell the reference another way, and please report this"
            )
        return ""

    def reason(self, name: str) -> str:
        """Why a pass of this result says nothing. Empty if it could have failed."""
        if (example := self._example.get(name)) is None or not example.bound.truth.size:
            return ""
        if example.is_open.mean() > MOSTLY:
            return mostly_excused(name)
        if self._hides_work(name) or self._takes_no_work(name):
            stand_in = self._always_passing(name)[0]
            return f"{stand_in} would pass too for {name}, so this says nothing of it"
        return ""

    def _always_passing(self, name: str) -> list[str]:
        passing = self._passing.get(name, [])
        return [words for words in passing if words != _ANOTHER_CASE or name in self._compared]

    def _takes_no_work(self, name: str) -> bool:
        """Whether stand-ins pass for the whole forward pass. One result may rightly be a copy."""
        forward = self._example.keys() - self._interface.gradients.keys()
        if name not in forward or any(map(self._hides_work, forward)):
            return False
        return all(map(self._always_passing, forward))

    def _hides_work(self, name: str) -> bool:
        """Whether a stand-in passes for want of precision, and not because it is right."""
        example, passing = self._example[name], self._always_passing(name)
        if not passing or passing[0] == _ANOTHER_CASE:
            return False
        got, bound = dict(self._stand_ins(example))[passing[0]], example.bound
        if example.name in self._interface.gradients:  # Some are zero, as a bias's before a norm.
            return bool((np.abs(got - bound.truth) > _CANCELLED * example.allowance[0]).any())
        return bound.as_written is not None and bool((bound.as_written != got).any())

    def _stand_ins(self, expected: ByReference) -> Iterator[tuple[str, Floats]]:
        yield "zeros", np.zeros(expected.bound.truth.size)
        sample = expected.sample
        for name, array in sample.tensors.items():
            dtype = self._interface.dtypes[name]
            if "float" in dtype and array.shape == sample.outputs[expected.name]:
                copy = expected.rule.out.round(format_of(dtype).unpack(array).ravel())
                yield f"a copy of {name}", copy


def _have_the_same_inputs(first: FusedSample, second: FusedSample, interface: Interface) -> bool:
    """Only for integers alone, whose values may never vary. Floats that are all held still count as
    another case, so that a kernel cannot pass on one call."""
    return all(
        "float" not in interface.dtypes[name] and np.array_equal(array, second.tensors[name])
        for name, array in first.tensors.items()
    )
