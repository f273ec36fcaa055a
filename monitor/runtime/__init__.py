"""Runs the engine in three ways: as a daemon, as a replay of files, or as a cluster."""
