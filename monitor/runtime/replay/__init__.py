"""Runs the engine over files, on the clock of the events' own timestamps."""
