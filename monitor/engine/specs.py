"""Says what each model's pipeline is loaded under, so that a reload can tell which models have changed."""

from collections.abc import Mapping
from dataclasses import dataclass

from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.ingest.batch import HoldOut, References


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """All that the configuration says about one model."""

    settings: ModelSettings
    hold_outs: Mapping[str, HoldOut]  # by version
    experiments: Mapping[str, ExperimentSettings]  # by name

    def is_same(self, other: "ModelSpec") -> bool:
        """Says whether a pipeline that was loaded under the other spec can go on under this one.

        Reference files count as the same only if they have not been read again.
        """
        return (
            (self.hold_outs is other.hold_outs or not (self.hold_outs or other.hold_outs))
            and self.settings.is_same(other.settings)
            and [*self.experiments] == [*other.experiments]
            and all(each.is_same(other.experiments[name]) for name, each in self.experiments.items())
        )


def model_specs(
    models: Mapping[str, ModelSettings], references: References, experiments: Mapping[str, ExperimentSettings]
) -> dict[str, ModelSpec]:
    """Returns each model's spec, by the model's name."""
    by_model: dict[str, dict[str, ExperimentSettings]] = {name: {} for name in models}
    for name, experiment in experiments.items():
        by_model.get(experiment.model, {})[name] = experiment
    return {name: ModelSpec(model, references.get(name, {}), by_model[name]) for name, model in models.items()}
