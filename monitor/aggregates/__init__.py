"""Cells: the counts and sums that every metric is computed from."""
