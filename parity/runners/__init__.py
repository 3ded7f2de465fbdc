"""Runs kernels: in worker processes, or in this one for a callable passed from Python."""
