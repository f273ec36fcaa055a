"""Turns the readings of all windows into the findings about drift and broken features, and into exclusions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from monitor.baseline.past import Past
from monitor.baseline.period import Exclusion
from monitor.checks.findings import (
    AlertKey,
    Breach,
    Evidence,
    Finding,
    Firing,
    FiringAlert,
    Recovered,
    StillBreached,
    Suspect,
    evidence_phrase,
    key_codes,
)
from monitor.checks.readings import Reading, date_change
from monitor.checks.sampling import Sampler
from monitor.config.limits import Basis
from monitor.core.times import DAY, MIN_TIME
from monitor.windows.view import ModelView

FEATURE_BROKEN, FEATURE_DRIFT = "FeatureBroken", "FeatureDrift"


@dataclass(frozen=True)
class _Subject:
    """One field of one version, as an alert's key names it."""

    view: ModelView
    now: int  # where the check's windows end
    key: AlertKey
    past: Past
    readings: Sequence[Reading]  # in order of their windows' lengths

    @property
    def gap(self) -> Exclusion | None:
        return self.past.latest_gap(self.readings[0].field)

    def excluded_from(self, start: int, persisted: bool = False) -> Exclusion:
        scope = self.past.history.distributions.scopes[self.readings[0].field]
        return Exclusion(start, self.now, self.past.version, feature=scope, persisted=persisted)


_Verdict = tuple[Finding | None, Exclusion | None]


def judge(
    view: ModelView, basis: Basis, sampler: Sampler, readings: Mapping[AlertKey, Sequence[Reading]], firing: Firing
) -> tuple[list[Finding], list[Exclusion]]:
    """Returns the findings and the periods to exclude. Each key's readings are in order of their windows' lengths."""
    verdicts: dict[AlertKey, _Verdict] = {}
    # A broken feature has drifted too. It raises no FeatureDrift, and one that came first goes on and ends with it.
    for key in sorted({**readings, **firing}, key=lambda key: key.name != FEATURE_BROKEN):
        as_broken = replace(key, name=FEATURE_BROKEN)
        broken, _ = verdicts.get(as_broken, (None, None))
        if key != as_broken and (broken or as_broken in firing):
            if key in firing and isinstance(broken, Recovered | StillBreached):
                verdicts[key] = replace(broken, key=key), None
        elif readings.get(key):
            version = key_codes(view, key)[0]
            past = sampler.pasts.get(version) or Past(sampler.history, version)
            subject = _Subject(view, view.end(basis), key, past, readings[key])
            has_drifted = bool(key.feature) and replace(key, name=FEATURE_DRIFT) in firing
            verdicts[key] = _follow(subject, firing[key]) if key in firing else _raise(subject, has_drifted)
    return [finding for finding, _ in verdicts.values() if finding], [gap for _, gap in verdicts.values() if gap]


def _raise(subject: _Subject, is_alerting: bool) -> _Verdict:
    """Judges a key that is not firing. `is_alerting` says that the field's latest exclusion is not over."""
    gap = subject.gap
    # A window that still holds a part of an alert that has ended would only raise that alert again.
    ended = gap.end if gap and not gap.persisted and not is_alerting else MIN_TIME
    if not (fired := next((each for each in subject.readings if each.fires and each.start >= ended), None)):
        return None, None
    evidence = _evidence(subject, fired, None)
    summary, suspects, change = evidence.summary, evidence.suspects, evidence.change
    breach = Breach(subject.key, subject.now, "warning", summary, suspects, fired.wait, fired.size, change)
    start = _exclusion_start(subject.past, gap, min(fired.start, change.onset))
    return breach, None if fired.wait else subject.excluded_from(start)


def _follow(subject: _Subject, alert: FiringAlert) -> _Verdict:
    """Judges a firing alert."""
    key, now, gap, timing = subject.key, subject.now, subject.gap, subject.view.timing
    if gap and gap.end >= alert.window_end:
        start = gap.start
    else:
        start = _exclusion_start(subject.past, gap, min(alert.window_end, alert.onset))
    deciding = _deciding(subject.readings, alert, subject.past.history.day)
    # A change that comes back every day has one exclusion, and persists once that is two weeks old.
    is_old = now >= min(alert.window_end, start + timing.week) + timing.week
    if deciding and deciding.symptom:
        if is_old and deciding.may_persist:
            return Recovered(key, now, ending="persisted"), subject.excluded_from(start, persisted=True)
        return StillBreached(key, now, _evidence(subject, deciding, alert.onset)), subject.excluded_from(start)
    if deciding or is_old:
        return Recovered(key, now, subject.view.settings.checks.resolve_after or min(timing.resolve_after, DAY)), None
    return None, None


def _exclusion_start(past: Past, previous: Exclusion | None, start: int) -> int:
    """Returns where a new alert's exclusion begins. A change that has come back within a day continues the last one.

    In the first week it does not, since `Past` then learns such a change as a cycle.
    """
    history = past.history
    if previous is None:
        return start
    if previous.persisted:
        return max(start, previous.end)
    is_repeat = start < previous.end + history.day and previous.start >= history.baseline.period.start + history.week
    return min(start, previous.end) if is_repeat else start


def _deciding(readings: Sequence[Reading], alert: FiringAlert, day: int) -> Reading | None:
    """Returns the reading that says whether a firing alert goes on, which it does if that reading has a symptom.

    Any window of up to a day keeps the alert going, since a change may show only at some hours. A longer window does so
    only if no shorter one can show that the alert is over. Only a window that starts after the onset can show that.
    """
    for reading in readings:
        if reading.symptom and reading.end - reading.start <= day:
            return reading
    # One length may have several readings, such as those of a binary model's score and of its class.
    for length in dict.fromkeys(reading.end - reading.start for reading in readings):
        alike = [reading for reading in readings if reading.end - reading.start == length]
        if shown := next((reading for reading in alike if reading.symptom), None):
            return shown
        if over := next((each for each in alike if each.start >= alert.onset and each.detectable < alert.size), None):
            return over
    return None


def _evidence(subject: _Subject, reading: Reading, onset: int | None) -> Evidence:
    view, key, past, symptom = subject.view, subject.key, subject.past, reading.symptom
    assert symptom, "only a reading with a symptom is evidence"
    change, start, cases = date_change(past, reading, symptom, onset)
    name = key.feature or ("The label" if key.name == "LabelDrift" else "The prediction")
    summary = (
        f"{name} {'looks broken' if key.name == FEATURE_BROKEN else 'has drifted'}: it {symptom.phrase} in "
        f"{_percent(change.now)} of cases, against the usual {_percent(change.usual)}, "
        f"{evidence_phrase(view, past.version, cases, start, reading.end)} {symptom.detail}"
    )
    return Evidence(summary.rstrip(), (Suspect(key.feature, symptom.suspect),) if key.feature else (), change)


def _percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"
