"""Reads the settings of a recipe in docs/platforms.md, and writes files of events."""

import json
import re

import yaml

from monitor.config.model import ModelSettings
from monitor.runtime.replay.run import replay
from tests.services.packages import ROOT


def recipe(heading):
    """Returns the settings of the first model under a heading."""
    page = (ROOT / "docs/platforms.md").read_text()
    (model,) = yaml.safe_load(re.search(rf"# {heading}\n.*?```yaml\n(.*?)```", page, re.DOTALL)[1])["models"].values()
    return model


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def replayed(model, predictions, outcomes):
    return replay({"m": ModelSettings.model_validate(model)}, [predictions], [outcomes])
