"""Known findings: the faults that a gate has accepted, by region."""

from .entries import Baseline, Entry
from .file import read, write
from .regions import entries_for
from .standing import Known
from .update import updated

__all__ = ["Baseline", "Entry", "Known", "entries_for", "read", "updated", "write"]
