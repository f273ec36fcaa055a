"""Runs each model's pipeline, for the daemon, a replay and a cluster's evaluator alike.

The engine is handed batches and times. It knows no source of events, and it reads no wall clock.
"""
