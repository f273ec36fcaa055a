"""Turns findings into alerts, groups alerts into incidents, and delivers notifications."""
