"""The truth: an activation's mathematical value at the exact input."""

from .certified import correctly_rounded, digits
from .truth import Truth, rounded, truth

__all__ = ["Truth", "correctly_rounded", "digits", "rounded", "truth"]
