"""Makes `python -m monitor` the same as the command `model-monitor`."""

from monitor.cli.app import main

main()
