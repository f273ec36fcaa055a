"""Removes a period, a version or a whole model from the state, as if its predictions had never come.

Everything is written into the open transaction, so the daemon's one commit makes all of it durable or none. The engine
then loads the model again, which drops every cache.
"""
