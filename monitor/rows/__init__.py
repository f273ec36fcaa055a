"""Keeps a model's joined rows, so that an incident can be examined case by case. No alert depends on them.

    JoinDelta -> `capture` (with `sampling`) -> `compaction` -> the database -> `reader` -> `Rows`

`store` ties the writing side together, and `schema` names the stored columns.
"""
