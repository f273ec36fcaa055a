"""Lists the dashboards, and renders each as the JSON file that Grafana loads."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.classification import classification
from dashboards.drift import drift
from dashboards.experiments import experiments
from dashboards.health import health
from dashboards.overview import overview
from dashboards.ranking import ranking
from dashboards.regression import regression

FOLDER = Path(__file__).with_name("json")
DASHBOARDS = (overview, classification, regression, ranking, drift, experiments, health)


def rendered() -> dict[Path, str]:
    """Returns the text of each file, by its path. A file is named after the function that builds it."""
    return {
        FOLDER / f"{build.__name__}.json": json.dumps(build().build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
        for build in DASHBOARDS
    }
