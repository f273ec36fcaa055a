"""Loads the models that a reload adds or changes, while their old pipelines go on taking events."""

from monitor.checks.isolation import CheckIsolation
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.engine.engine import Engine
from monitor.engine.pipeline import ModelPipeline
from monitor.engine.specs import model_specs
from monitor.ingest.batch import References
from monitor.store.database import STORE_ERRORS


class Reload:
    """The models of a reload, before they are put in force. Nothing here changes the engine or the database.

    `isolations` has an entry for each model of the new settings.
    """

    def __init__(
        self, engine: Engine, settings: Settings, references: References, isolations: dict[str, CheckIsolation]
    ) -> None:
        self.settings, self.references = settings, references
        self.specs = model_specs(settings.daemon_models, references, settings.experiments)
        self._engine, self._isolations = engine, isolations
        self._changed = engine.changed(self.specs)
        self.replaced = {name: engine.models[name] for name in self._changed if name in engine.models}
        """The pipelines that the new ones replace. They must be saved, and be lent until `load` is done."""
        self._loaded: dict[str, ModelPipeline] = {}
        self._refusal: UserError | None = None

    def load(self) -> None:
        """Loads the changed models from the last commit. Any thread may call this."""
        try:
            for name in self._changed:
                self._loaded[name] = self._load(name)
        except UserError as error:
            self._refusal = error
        except STORE_ERRORS:
            return  # A model may have to write, as to rebuild a lost file. `pipelines` loads the rest on the writer.

    def pipelines(self) -> dict[str, ModelPipeline]:
        """Returns the changed models, up to date with the codes of the events that came while they were loaded.

        Raises UserError if a model's stored state cannot be continued.
        """
        if self._refusal:
            raise self._refusal
        pipelines = {}
        for name in self._changed:
            loaded, old = self._loaded.get(name), self._engine.models.get(name)
            if old:
                old.save()
            is_usable = loaded and old is self.replaced.get(name) and (not old or loaded.succeed(old))
            pipelines[name] = loaded if loaded and is_usable else self._load(name)
        return pipelines

    def _load(self, name: str) -> ModelPipeline:
        return self._engine.load(name, self.specs[name], self._isolations[name])
