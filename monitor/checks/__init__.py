"""The checks, which look for problems in a view of a model and return findings for alerting to apply.

base.py defines what a check is, and runner.py runs all the checks of one model. Each check starts in one file:
drops.py, decay.py, early.py, drift.py, coverage.py, thresholds.py, arrivals.py, disk.py and config_files.py. The other
files have their rules and statistics.
"""
