"""Gives the checks the findings of a model's experiments."""

from collections.abc import Iterator, Mapping

from monitor.checks.findings import Finding, Firing
from monitor.experiments.experiment import Experiment
from monitor.experiments.experiment_set import experiment_findings


def findings(experiments: Mapping[str, Experiment], firing: Firing, clock: int, live: bool) -> Iterator[Finding]:
    yield from experiment_findings(experiments, firing, clock, live)
