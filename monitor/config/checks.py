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
    """`low` doubles each tolerance and asks for more evidence; `high` halves them and asks for less. The tolerances of
    label coverage, and the limits on silence, stay as they are."""
    metrics: Names | None = None
    """Those whose drops raise an alert. By default the task's watched metrics, and each of `values`."""
    features: Names | None = None
    """Those whose drift raises an alert; by default all. The others are still reported, and can still be suspects."""
    disable: Annotated[tuple[Automatic, ...], BeforeValidator(listed)] = ()
    """Alerts to turn off, by name. Without `NoOutcomes` and `LabelCoverageDrop`, nothing holds the metric alerts."""
    resolve_after: Duration | None = None
    """How much data must be normal before an alert ends. By default 4 times the shortest window, up to `1h`, and at
    least that window."""

    @property
    def leniency(self) -> float:
        """Multiplies every tolerance."""
        return _SENSITIVITIES[self.sensitivity][0]

    @property
    def evidence(self) -> float:
        """The standard errors by which a single watched metric must fall."""
        return _SENSITIVITIES[self.sensitivity][1]
