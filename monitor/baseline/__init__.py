"""Learns the normal values of a model's metrics and distributions, for the checks to compare its windows with.

placement.py decides where the baseline periods lie, and period.py reads them. model.py fits their cycles and variance,
for metrics (metrics.py) and for distributions (distributions.py).
"""
