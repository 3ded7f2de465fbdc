"""When glibc gives freed memory back to the system. With another C library this does nothing."""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MAX_HEAP_ALLOCATION = 32 << 20  # bytes; the most that glibc accepts
_MAX_FREE_HEAP = 256 << 20  # bytes of freed memory that the process holds on to


def trim_heap() -> None:
    """Returns the freed pages that lie between others in use, which glibc otherwise keeps."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_heap() -> None:
    """Keeps glibc from returning each large temporary array's pages, only to fault them in again.

    The faults would cost more than most kernels.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION)
        mallopt(_M_TRIM_THRESHOLD, _MAX_FREE_HEAP)
