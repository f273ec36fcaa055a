"""`run`."""

from monitor.cli.options import Config
from monitor.cli.serving import serve
from monitor.config.load import load


def run(config: Config) -> None:
    """Run the daemon. SIGTERM commits and exits; SIGHUP reloads the configuration."""
    serve(lambda: load(config))
