"""Runs the engine over files, on the events' own clock."""
