"""Estimates the effect of a change that was not randomised, for the command `effect`.

The estimates come from a file and not from the pipeline. Each is valid once, and not under repeated analysis.
"""
