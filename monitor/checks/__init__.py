"""The checks, which look for problems in a view of a model and return findings for alerting to apply.

base.py defines what a check is, and runner.py runs all the checks of one model. Each check is one file: drops.py,
drift.py, coverage.py, thresholds.py, arrivals.py and disk.py.
"""
