"""Keeps a model's aggregates by time, and gives the checks and the report a view of them as windows."""
