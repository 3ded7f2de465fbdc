"""The truth, and from it what is expected of each output."""

from parity.core.rule import Rule
from parity.core.sample import Sample

from .certified import correctly_rounded, digits
from .expected import Expected
from .running_bound import ByRunningBound
from .slope import BySlope
from .truth import Truth, rounded, truth

__all__ = [
    "BySlope",
    "Expected",
    "Truth",
    "correctly_rounded",
    "digits",
    "expect",
    "rounded",
    "truth",
]


def expect(rule: Rule, sample: Sample, *, lasting: bool = False) -> Expected:
    """The truth of a `lasting` sample is kept on disk."""
    if sample.is_vector:
        return BySlope(rule, rule.fmt.unpack(sample.first), sample, lasting=lasting)
    return ByRunningBound(rule, sample, lasting=lasting)
