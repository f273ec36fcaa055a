"""Turns the findings of checks into alerts, groups alerts into incidents, and delivers notifications.

In order: `tracker` applies findings to alerts, `incidents` groups them, `notification_log` decides what each receiver
has yet to be sent, the daemon commits that to the outbox, and `notifier` and `receivers` deliver it.
"""
