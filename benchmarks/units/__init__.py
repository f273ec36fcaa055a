"""Measures intervals and alerts where units repeat: `python -m benchmarks.units`."""
