"""Defines what the user asks `forget` to remove, and what the removal covers."""

from dataclasses import dataclass, field

from monitor.alerting.alert import Alert
from monitor.join.scope import Scope


@dataclass(frozen=True)
class ForgetRequest:
    """Names a scope of a model, or some ids of its rows. With neither, it names the whole model."""

    model: str
    scope: Scope | None = None
    ids: frozenset[str] | None = None
    with_outcomes: bool = False  # whether the scope's outcomes are removed too, instead of waiting for it again

    @property
    def is_whole_model(self) -> bool:
        return self.scope is None and self.ids is None


@dataclass(frozen=True)
class Forgotten:
    """What a `forget` removes or ends."""

    predictions: dict[str, int] = field(default_factory=dict)  # by version
    remembered: int = 0  # how many of those the join still has, with their outcomes
    experiments: list[str] = field(default_factory=list)  # the experiments that lose predictions
    baselines: list[str] = field(default_factory=list)  # the baseline periods that lose predictions
    alerts: list[Alert] = field(default_factory=list)  # the firing alerts that end
    rows: int = 0
