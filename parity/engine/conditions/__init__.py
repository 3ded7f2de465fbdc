"""Finds faults that depend on how a kernel is called: its length, layout, threads and dy."""
