"""`schema`."""

import json

from monitor.config.schema import json_schema


def schema() -> None:
    """Print the configuration's JSON Schema, with which an editor completes and checks the file."""
    print(json.dumps(json_schema(), indent=2))
