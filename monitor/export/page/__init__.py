"""The report as a page: live from the daemon, or as one file that needs nothing else."""
