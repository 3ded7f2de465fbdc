"""Known findings: the faults that a gate has accepted, by region."""

from .entries import Baseline, Entry
from .file import read, write
from .standing import Known
from .update import updated

__all__ = ["Baseline", "Entry", "Known", "read", "updated", "write"]
