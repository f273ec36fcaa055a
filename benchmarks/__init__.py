"""Benchmarks of speed, size, alert quality and statistical validity. docs/benchmarks.md has their results."""
