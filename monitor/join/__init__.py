"""Joins predictions with their outcomes by id or by unit, whichever arrives first, and returns what that changes.

    decoded events -> records (with `codebook` and `binning`) -> `queues` -> `joiner` (with a `matcher`) -> `JoinDelta`

An outcome is stored as *outcome fields*, one record each: its label, each of its business values, each graded item, or
a retraction. A later outcome can therefore correct one field and leave the others as they are.
"""
