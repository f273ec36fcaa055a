"""Completes a configuration that includes files, with the help of the stored state.

The state has the last good definitions, which stand in for a wrong file. It also decides whether a model's valid
settings can continue its stored sums. That is tried here, on a connection of its own, so that a refusal fails one file
and not the whole reload.
"""

import logging
from collections.abc import Mapping
from functools import partial

from monitor.checks.config_files import consequence
from monitor.config.base import Problem
from monitor.config.configuration import Configuration
from monitor.config.last_good import LastGood
from monitor.config.model import ModelSettings
from monitor.config.resolve import resolve
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.ingest.files.reference import ReferenceFiles
from monitor.join.codebook import Codebook
from monitor.store.database import STORE_ERRORS, Database, explain_store_error
from monitor.store.state import StateStore, stored_models

log = logging.getLogger(__name__)

LAST_GOOD = "last good"
"""The name of the daemon's document that holds a `LastGood`."""


def complete(
    configuration: Configuration, database: Database, references: ReferenceFiles, running: Mapping[str, ModelSettings]
) -> Settings:
    """Returns the settings to run, and logs each wrong file. Raises UserError if the main file is wrong.

    Any thread may call this. `running` has the settings that the state is known to accept.
    """
    try:
        with database.committed() as committed:
            last_good = StateStore(committed).load(LAST_GOOD, LastGood())
            trial = partial(_refusal, committed, references, running)
            settings = resolve(configuration, last_good, stored_models(committed), trial)
    except STORE_ERRORS as error:
        raise UserError(f"Cannot read the state in {database.name}: {explain_store_error(error)}.") from None
    for file in settings.files.wrong:
        for line in (consequence(file), *file.error.splitlines()):
            log.error("%s", line)
    return settings


def _refusal(
    database: Database,
    references: ReferenceFiles,
    running: Mapping[str, ModelSettings],
    name: str,
    model: ModelSettings,
    is_kept: bool,
) -> Problem | None:
    if name not in running or not running[name].is_same(model):
        try:
            Codebook(name, model, StateStore(database, name), experiments=0)
        except UserError as error:
            return (), str(error)
    try:
        references.try_model(name, model, is_kept)
    except UserError as error:
        return ("reference",), str(error)
    return None
