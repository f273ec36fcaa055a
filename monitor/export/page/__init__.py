"""Renders the report as a web page: live from the daemon, or as one file that needs nothing else."""
