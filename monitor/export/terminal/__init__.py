"""Renders the report as text for a terminal."""
