"""The settings of a model's automatic checks."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from monitor.config.base import Duration, Name, Section, listed

Automatic = Literal[
    "MetricDrop",
    "EstimatedDrop",
    "FeatureDrift",
    "PredictionDrift",
    "LabelDrift",
    "LabelCoverageDrop",
    "NoPredictions",
    "NoOutcomes",
    "LateOutcomes",
    "RejectedEvents",
]

_SENSITIVITIES = {"low": (2.0, 5.5), "normal": (1.0, 4.5), "high": (0.5, 3.75)}

Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]


class Checks(Section):
    sensitivity: Literal["low", "normal", "high"] = "normal"
    metrics: Names | None = None
    features: Names | None = None
    disable: Annotated[tuple[Automatic, ...], BeforeValidator(listed)] = ()
    resolve_after: Duration | None = None

    @property
    def leniency(self) -> float:
        """Multiplies every tolerance."""
        return _SENSITIVITIES[self.sensitivity][0]

    @property
    def evidence(self) -> float:
        """The standard errors by which a single watched metric must fall."""
        return _SENSITIVITIES[self.sensitivity][1]
