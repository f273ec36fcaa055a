"""A/B tests and shadow deployments, with verdicts that stay valid however often they are read."""
