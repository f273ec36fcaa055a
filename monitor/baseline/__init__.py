"""Learns the normal values of a model's metrics and distributions, for the checks to compare its windows with.

placement.py places the baseline periods, where start.py finds that the first real traffic begins. history.py judges
events that are older than the live traffic. period.py reads the periods. model.py fits their cycles and variance, for
metrics (metrics.py) and for distributions (distributions.py).
"""
