"""Renders the report for Prometheus, the terminal, the web page and Grafana."""
