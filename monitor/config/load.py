"""Loads a configuration into `Settings`, or raises one error that lists everything wrong with it.

Loading has four steps: parse the files within size limits, put the defaults under each model, fill in environment
variables, and validate. `load` refuses a configuration that has any wrong file. A daemon calls `read_configuration` and
`resolve` instead, so that a wrong included file fails only its own models.
"""

from pathlib import Path
from typing import Any

from monitor.config.configuration import Configuration
from monitor.config.problems import attempt, error_list, format_key_path
from monitor.config.resolve import resolve_strictly
from monitor.config.secrets import KNOWN_SECRETS
from monitor.config.settings import Settings
from monitor.core.errors import UserError


def load(path: Path) -> Settings:
    """Read a configuration with the files that it includes, and register its secrets. Raises UserError."""
    return resolve_strictly(Configuration(path))


def read_configuration(path: Path) -> Settings | Configuration:
    """Return the settings of a single file, or else the parsed files, for `resolve` to complete.

    Raises UserError, with the errors of the models too, if the daemon's own settings are wrong.
    """
    configuration = Configuration(path)
    is_single = len(configuration.files) == 1
    return resolve_strictly(configuration) if is_single or configuration.problems else configuration


def own_settings(read: Settings | Configuration) -> Settings:
    """Return settings that are complete apart from the models and the experiments."""
    return read if isinstance(read, Settings) else read.daemon


def validated(document: Any, source: str, folder: Path = Path()) -> Settings:
    """Validate settings that come from no file, and so have no variables, `include` or `defaults`. Raises UserError.

    `source` names the configuration in that error. Relative paths start at `folder`.
    """
    settings, problems = attempt(lambda: Settings.model_validate(document, context={"folder": folder}))
    if settings is None:
        hide = KNOWN_SECRETS.hide
        raise UserError(
            error_list(source, problems, lambda each: f"{format_key_path(each[0], KNOWN_SECRETS)}: {hide(each[1])}")
        )
    return settings
