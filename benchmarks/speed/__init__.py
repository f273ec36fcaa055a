"""Measures speed and size, beside other tools in the same run."""
