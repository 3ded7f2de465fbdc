"""The truth: an op's mathematical value at the exact inputs."""

from .certified import correctly_rounded, digits
from .references import Reference, reference
from .truth import Truth, rounded, truth

__all__ = ["Reference", "Truth", "correctly_rounded", "digits", "reference", "rounded", "truth"]
