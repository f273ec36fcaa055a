"""Formats and sends notifications to each kind of receiver."""
