"""Estimates the effect of a change that was not randomised, for the command `effect`.

The estimates come from a file and not from the pipeline. Their intervals hold for a single analysis, and not for
repeated analyses as data accumulates.
"""
