"""How far a model's baselines have come."""

from collections.abc import Iterator

import numpy as np

from monitor.engine.model import Model
from monitor.metrics.cells import Stat
from monitor.report.schema import BaselineReport, Drifted, ModelReport
from monitor.times import iso
from monitor.windows.baseline import Baseline
from monitor.windows.baselines import INPUTS, OUTCOMES, Baselines
from monitor.windows.view import View


def baseline_reports(model: Model) -> dict[str, BaselineReport]:
    baselines = model.watch.baselines
    found = {INPUTS: _report(baselines, baselines.inputs)}
    if model.settings.task or model.settings.values:
        found[OUTCOMES] = _report(baselines, baselines.outcomes)
    return found


def baseline_notes(model: ModelReport, view: View) -> Iterator[str]:
    for version, checked in model["versions"].items():
        if checked["held"]:
            yield f"the metric alerts of version {version} are held, since its mature windows lack labels."
    yield from _feature_notes(model, view)


def _feature_notes(model: ModelReport, view: View) -> Iterator[str]:
    compared = [found for found in model["versions"].values() if found["prediction_drift"]]
    for name in view.settings.features:
        rates = {found["drift"][name]["missing_rate"] for found in model["versions"].values()} - {None}
        if rates == {1}:
            yield f"no recent prediction has the feature {name}. If it has another name there, say so in `fields`."
        elif any(_is_blunt(view, name, found["drift"][name]) for found in model["versions"].values()):
            yield (
                f"many values of the feature {name} are beyond its bins, so a further move would not show. "
                "`baseline reset` with no times fits them again."
            )
        elif compared and all(found["drift"][name]["distance"] is None for found in compared):
            yield f"the baseline lacks the feature {name}, so its drift is not checked. `baseline reset` takes it in."


def _is_blunt(view: View, name: str, found: Drifted) -> bool:
    feature = view.codebook.features[view.codebook.feature_codes[name]]
    shares = {each["bin"]: each["share"] for each in found["bins"]}
    return feature.has_outgrown(np.array([shares.get(at, 0) for at in range(feature.width)]))


def _report(baselines: Baselines, baseline: Baseline | None) -> BaselineReport:
    found: BaselineReport = {
        "state": "learning",
        "source": "reset" if baselines.state.was_reset else "first days",
        "progress": 0.0,
        "start": None,
        "end": None,
        "predictions": 0,
    }
    if baselines.uses_reference:
        cases = baseline.whole()[1].overall().of(Stat.PREDICTIONS).sums[0].max(initial=0) if baseline else 0
        found.update({"state": "complete", "source": "reference", "progress": 1.0, "predictions": int(cases)})
    elif baseline:
        period = baseline.period
        found["state"] = "complete" if baseline.is_complete else "growing" if baseline.is_usable else "learning"
        found["progress"] = (baseline.until - period.start) / period.length
        found["predictions"] = int(baseline.count(Stat.PREDICTIONS))
        found["start"], found["end"] = iso(period.start), iso(period.end)
    return found
