"""Stores the daemon's state in SQLite or PostgreSQL.

Every stage writes through one `Database`, and so in one transaction. Counts, input offsets and pending notifications
therefore become durable together, or not at all.
"""
