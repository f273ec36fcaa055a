"""Upgrades a stored state to the current format. `versions/` has one Alembic revision per format."""
