"""Runs the replays of the real streams in a pool of processes, and prints their scores as Markdown tables."""

import argparse
import json
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.real import scoring
from benchmarks.real.faults import ALIKE, BREAKS, Fault, inject, plan_broken_features, plan_severe_faults
from benchmarks.real.streams import (
    CONFIGURATIONS,
    SOURCES,
    draft_configurations,
    label_wait,
    model_section,
    read_stream,
    replay_stream,
)
from benchmarks.tables import heading, row
from monitor.core.times import MIN_TIME, WEEK, iso
from monitor.report.schema import Report
from tests import data

PARTS = ("healthy", "faults", "features")
STREAMS_WITH_KNOWN_EVENTS = ("bike", "census")


class Trial(NamedTuple):
    """One injected fault, with the replay that has it."""

    fault: Fault
    report: Future[Report]
    previous_end: int  # when the fault before it in that replay ended


class Verdict(NamedTuple):
    caught: bool
    already_firing: bool  # such an alert fired during the week in the untouched replay
    caught_late: bool = False


@dataclass(frozen=True)
class Case:
    """One stream under one configuration, with its replays."""

    stream: str
    configuration: str
    text: str  # of the configuration
    span: scoring.Period
    gaps: list[scoring.Period]
    overtime: int  # how long after a severe fault's week a page still counts as a late one
    untouched: Future[Report]
    severe: list[Trial] = field(default_factory=list)  # in runs of ALIKE
    broken: list[Trial] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("real streams")
    group.add_argument("--streams", nargs="+", choices=SOURCES, default=list(SOURCES))
    group.add_argument("--configurations", nargs="+", choices=CONFIGURATIONS, default=CONFIGURATIONS)
    group.add_argument("--injections", type=int, default=18, help="severe faults, and broken features, in each stream")
    group.add_argument("--days", type=int, help="use only the start of each stream; injections need about 200")
    group.add_argument("--keep", type=Path, metavar="FOLDER", help="save the configurations and reports there")


def run(pool: Executor, parts: Sequence[str], options: argparse.Namespace) -> None:
    """Runs the named `PARTS`. Every part needs the untouched replay, so its figures are always printed.

    The replays are submitted in the order of their tables, so that each table is printed as early as it can be.
    """
    names = []
    for name in options.streams:
        if missing := SOURCES[name].missing_files:
            print(f"Skipped {name}: {', '.join(missing)} is missing from {data.FOLDER}.", flush=True)
        else:
            names.append(name)
    if not names:
        return
    prepared = [_prepare(pool, name, parts, options) for name in names]
    cases = [case for each in prepared for case in each.cases]
    for each in prepared:
        for case in each.distinct_cases:
            case.severe.extend(_start_trials(pool, case, "faults", each.severe_plans, case.overtime, options))
    for each in prepared:
        for case in each.distinct_cases:
            case.broken.extend(_start_trials(pool, case, "features", each.broken_plans, WEEK, options))

    _print_noise(cases)
    _print_pages([case for case in cases if case.stream in STREAMS_WITH_KNOWN_EVENTS])
    if "faults" in parts:
        _print_severe_faults(cases)
    if "features" in parts:
        _print_broken_features(cases)


class Prepared(NamedTuple):
    """One stream's cases, and the faults that each of them gets."""

    cases: list[Case]
    distinct_cases: list[Case]  # a case with the same settings as one of these shares that case's replays and trials
    severe_plans: list[list[Fault]]
    broken_plans: list[list[Fault]]


def _prepare(pool: Executor, name: str, parts: Sequence[str], options: argparse.Namespace) -> Prepared:
    """Drafts a stream's configurations, submits its untouched replays, and plans its faults."""
    stream = read_stream(name, options.days)
    texts, gaps = draft_configurations(stream), scoring.real_gaps(stream.ts)
    cases: list[Case] = []
    distinct: list[Case] = []
    for configuration in options.configurations:
        text = texts[configuration]
        if twin := next((case for case in distinct if model_section(case.text) == model_section(text)), None):
            print(f"{name}: {configuration} is the same as {twin.configuration}, and is not run again.", flush=True)
            cases.append(replace(twin, configuration=configuration))
            continue
        untouched = pool.submit(_replay, name, text, [], None, f"{name}-{configuration}-untouched", options)
        distinct.append(Case(name, configuration, text, stream.span, gaps, WEEK + label_wait(stream, text), untouched))
        cases.append(distinct[-1])

    def plans(part: str, plan: Callable[[int, np.random.Generator], list[list[Fault]]]) -> list[list[Fault]]:
        """A part's faults do not depend on which other streams or parts are run."""
        random = np.random.default_rng([options.seed, zlib.crc32(f"{name} {part}".encode())])
        return plan(options.injections, random) if part in parts else []

    severe = plans("faults", partial(plan_severe_faults, stream))
    broken = plans("features", partial(plan_broken_features, stream, model_section(texts["init"])["features"]))
    return Prepared(cases, distinct, severe, broken)


def _start_trials(
    pool: Executor, case: Case, part: str, plans: list[list[Fault]], overtime: int, options: argparse.Namespace
) -> Iterator[Trial]:
    """Submits one replay for each plan, which is cut off `overtime` after the plan's last fault."""
    for at, plan in enumerate(plans):
        title, until = f"{case.stream}-{case.configuration}-{part}-{at}", plan[-1].week.end + overtime
        report = pool.submit(_replay, case.stream, case.text, plan, until, title, options)
        for fault, previous_end in zip(plan, [MIN_TIME, *(fault.week.end for fault in plan)], strict=False):
            yield Trial(fault, report, previous_end)


def _replay(
    name: str, configuration: str, faults: Sequence[Fault], until: int | None, title: str, options: argparse.Namespace
) -> Report:
    stream, keep = reduce(inject, faults, read_stream(name, options.days)), options.keep
    began = time.process_time()
    report = replay_stream(stream, configuration, until)
    injected = "".join(f"; {fault.column} {fault.kind} from {iso(fault.week.start)[:16]}" for fault in faults)
    print(f"{title}: {time.process_time() - began:.0f} s of CPU{injected}", file=sys.stderr)
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{title}.yml").write_text(configuration, encoding="utf-8")
        (keep / f"{title}.json").write_text(json.dumps(report))
    return report


def _print_noise(cases: Sequence[Case]) -> None:
    rates = "Critical incidents a month", "Notified incidents a month", "Time alerting", "Time critical"
    heading("Stream", "Configuration", "Model", "Months", *rates, "Pages", "Real gaps")
    healthy: dict[str, list[tuple[float, ...]]] = {}
    for case in cases:
        noise = scoring.noise(case.untouched.result(), case.span, case.gaps)
        critical, notified, health = noise.critical / noise.months, noise.notified / noise.months, SOURCES[case.stream]
        counts = f"{critical:.2f} ({noise.critical})", f"{notified:.2f} ({noise.notified})"
        shares = f"{noise.firing:.0%}", f"{noise.paging:.0%}"
        cells = f"{noise.months:.1f}", *counts, *shares, noise.pages, noise.gaps
        row(case.stream, case.configuration, health.health, *cells)
        if health.health == "healthy":
            healthy.setdefault(case.configuration, []).append((critical, notified, noise.firing, noise.paging))
    for configuration, figures in healthy.items():
        critical, notified, firing, paging = np.mean(figures, axis=0)
        means = f"{critical:.2f}", f"{notified:.2f}", f"{firing:.0%}", f"{paging:.0%}"
        row(f"**Mean of {len(figures)}**", configuration, "healthy", "", *means, "", "")


def _print_pages(cases: Sequence[Case]) -> None:
    """Prints each page and each notice of decay, apart from those about real gaps."""
    if cases:
        heading("Stream", "Configuration", "Sent", "Alert", "About", "Ended", "First suspects")
    for case in cases:
        for sent in scoring.announcements(case.untouched.result()):
            alerts = [
                alert
                for alert in sent.alerts
                if (alert["severity"] == "critical" or alert["name"] == "MetricDecay")
                and not scoring.is_about_gap(alert, case.gaps)
            ]
            if not alerts:
                continue
            names = ", ".join(sorted({alert["name"] for alert in alerts}))
            about = ", ".join(sorted({alert["metric"] or alert["feature"] or "" for alert in alerts}))
            endings = [alert["ended"] for alert in alerts]
            ended = max(endings)[:10] if all(endings) else "never"
            suspects = ", ".join(sorted({first["field"] for alert in alerts for first in alert["suspects"][:1]}))
            row(case.stream, case.configuration, iso(sent.time)[:10], names, about, ended, suspects)


def _reports(case: Case, trial: Trial) -> tuple[Report, Report]:
    """Returns a trial's report and its control. Warns if the two differ even before the first fault."""
    report, control = trial.report.result(), case.untouched.result()
    if trial.previous_end == MIN_TIME and not scoring.agree_before(report, control, trial.fault.week.start):
        print(f"Warning: two replays of {case.stream} raised different alerts before any fault.", file=sys.stderr)
    return report, control


def _severe_verdict(case: Case, trial: Trial) -> Verdict:
    week, (report, control) = trial.fault.week, _reports(case, trial)
    onsets, overtime = scoring.Period(trial.previous_end, week.end), scoring.Period(week.end, week.end + case.overtime)
    caught = scoring.paged(report, control, week, onsets)
    caught_late = not caught and scoring.paged(report, control, overtime, onsets)
    return Verdict(caught, scoring.already_firing(control, week), caught_late)


def _broken_verdict(case: Case, trial: Trial) -> Verdict:
    week, feature, (report, control) = trial.fault.week, trial.fault.column, _reports(case, trial)
    return Verdict(scoring.alerted(report, control, week, feature), scoring.already_firing(control, week, feature))


def _groups(cases: Sequence[Case]) -> list[tuple[str, str, list[Case]]]:
    """Returns the rows of a table: each case, and then all the streams under each configuration."""
    groups = [(case.stream, case.configuration, [case]) for case in cases]
    for configuration in dict.fromkeys(case.configuration for case in cases):
        groups.append(("**All**", configuration, [case for case in cases if case.configuration == configuration]))
    return groups


def _caught(verdicts: Sequence[Verdict]) -> str:
    caught = sum(verdict.caught for verdict in verdicts)
    return f"{caught} of {len(verdicts)} ({caught / len(verdicts):.0%})" if verdicts else ""


def _masked(verdicts: Sequence[Verdict]) -> int:
    return sum(verdict.already_firing and not verdict.caught for verdict in verdicts)


def _print_severe_faults(cases: Sequence[Case]) -> None:
    caught = "Severe faults paged", "First of three", "Third"
    heading("Stream", "Configuration", *caught, "Paged after the week", "Missed while firing anyway")
    for name, configuration, members in _groups(cases):
        verdicts = [_severe_verdict(case, trial) for case in members for trial in case.severe]
        first, last, late = verdicts[::ALIKE], verdicts[ALIKE - 1 :: ALIKE], sum(each.caught_late for each in verdicts)
        row(name, configuration, _caught(verdicts), _caught(first), _caught(last), late, _masked(verdicts))


def _print_broken_features(cases: Sequence[Case]) -> None:
    kinds = (kind.capitalize() for kind in BREAKS)
    heading("Stream", "Configuration", "Broken features alerted", *kinds, "Missed while firing anyway", "Missed")
    for name, configuration, members in _groups(cases):
        judged = [(trial.fault, _broken_verdict(case, trial)) for case in members for trial in case.broken]
        verdicts = [verdict for _, verdict in judged]
        by_kind = (_caught([verdict for fault, verdict in judged if fault.kind == kind]) for kind in BREAKS)
        missed = [f"{fault.column} {fault.kind}" for fault, verdict in judged if not verdict.caught]
        listed = ", ".join(missed) if name in SOURCES else ""
        row(name, configuration, _caught(verdicts), *by_kind, _masked(verdicts), listed)
