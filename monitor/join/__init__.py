"""Joining predictions with their outcomes, whichever comes first.

An outcome is kept as *facts*: one for its label, for each value, for each item's grade, or for a retraction.
"""
