"""A commented configuration from sample events."""

import re
from collections import defaultdict
from typing import Any

from monitor.config.limits import metric_names
from monitor.config.model import EVENT_FIELDS, FOLD, MAX_FEATURES
from monitor.ingest.batch import Document
from monitor.onboarding import roles as guessing
from monitor.onboarding.draft import Draft
from monitor.onboarding.profile import Field, opened, profile
from monitor.onboarding.roles import FEW_VALUES, NO_FEATURES, Roles
from monitor.onboarding.samples import SAMPLE_SIZE
from monitor.onboarding.tasks import guess_task, guessed_cutoffs
from monitor.onboarding.timing import date_pattern, guess_labels, guess_timing, lacks_zone
from monitor.tasks.catalogue import task_class

MAX_CATEGORIES = 200
MAX_SEGMENTS, MAX_SEGMENT_VALUES, MAX_VALUES = 2, 100, 20
SEGMENT_WORDS = {"country", "region", "city", "market", "device", "platform", "channel", "segment", "tier", "language"}
EARNINGS = {"revenue", "value", "amount", "gmv", "spend", "profit", "sales"}


def configuration(predictions: list[Document], outcomes: list[Document] | None, name: str) -> str:
    whole = Draft()
    (format_of_predictions, served), (format_of_outcomes, known) = (
        opened(predictions, "prediction"),
        opened(outcomes or [], "outcome"),
    )
    for model, (rows, its_outcomes) in _by_model(served, known, name).items():
        draft = whole.section("models", model)
        for kind, found in {"predictions": format_of_predictions, "outcomes": format_of_outcomes}.items():
            if found != "plain":
                draft.guess(f"{kind}.format", found, "from the events' envelope")
        if experiment := _model(draft, rows, its_outcomes):
            whole.section("experiments", f"{model}-test").put("model", model)
            for key, (value, why) in experiment.items():
                whole.section("experiments", f"{model}-test").guess(key, value, why)
    whole.remark("kafka: {bootstrap_servers: localhost:9092}  # without it, events come over HTTP or from files")
    whole.remark("notify: [{webhook: http://127.0.0.1:9000/hook}]")
    head = f"# From {len(predictions):,} predictions" + f" and {len(known):,} outcomes" * bool(known)
    heads = [f"{head}. Read each `guess`, and settle each `CHECK`."]
    if len(predictions) >= SAMPLE_SIZE:
        heads.append("# Those are the first in the file, so a version or an experiment that begins later is not seen.")
    return "\n".join([*heads, *whole.lines()])


def _by_model(
    served: list[Document], known: list[Document], name: str
) -> dict[str, tuple[list[Document], list[Document]]]:
    def names(rows: list[Document]) -> dict[int, str]:
        named = guessing.model_name(Roles(profile(rows)))
        return {at: str(value) for at, value in named.values.items()} if named else {}

    found: dict[str, tuple[list[Document], list[Document]]] = defaultdict(lambda: ([], []))
    of_served, of_known = names(served), names(known)
    for at, row in enumerate(served):
        found[of_served.get(at) or next(iter(of_served.values()), name)][0].append(row)
    for at, row in enumerate(known):
        for model in [of_known[at]] if of_known.get(at) in found else list(found):
            found[model][1].append(row)
    return found


def _model(draft: Draft, rows: list[Document], outcome_rows: list[Document]) -> dict[str, tuple[Any, str]]:
    """Returns the settings of an experiment, if the events have arms."""
    outcomes = Roles(profile(outcome_rows)) if outcome_rows else None
    served = guessing.of_predictions(profile(rows), outcomes)
    if outcomes:
        guessing.of_outcomes(outcomes)
    task = guess_task(draft, served, outcomes)
    served.give("unit", [each for each in served.free if each.path == "unit" and len(each.counts) > FEW_VALUES])
    if "arm" in served.found:
        guessing.unit(served)
        if task and "unit" not in served.found:
            draft.remark("CHECK: if one user makes many predictions, name the user's id as `unit` under `fields`.")
        if "version" not in served.found:
            served.found["version"] = served.found["arm"]
    reserved = {*EVENT_FIELDS, FOLD, *metric_names({"task": task})}
    values = _values(draft, outcomes if task else outcomes or served, task, reserved)
    _features(draft, served, reserved | {*values})
    _fields(draft, served, outcomes)
    guess_timing(draft, served, outcomes)
    guess_labels(draft, served, outcomes, task)
    arm = served.found.get("arm")
    cutoffs = guessed_cutoffs(served) if task == "ranking" else []
    leading = [
        name
        for name in task_class(task)(cutoffs=tuple(cutoffs)).leading_metrics
        if name != "auc" or "score" in served.found
    ]
    metrics = [*leading[:1], *values]
    if not (arm and metrics):
        return {}
    arms = {str(value) for value in arm.values.values() if isinstance(value, str)} or arm.counts.keys()
    control = min(arms, key=lambda text: (not re.search("control|base", text.lower()), text))
    return {
        "control": (control, f"of the values of {arm.path}"),
        "metrics": (metrics, "the first decides, and the rest guard"),
    }


def _own_name(draft: Draft, each: Field, taken: set[str], section: str = "fields") -> str:
    """Writes its path where the name alone would not find it."""
    name = each.leaf if each.leaf not in taken else "_".join([*each.words, "x"][: max(len(each.words), 2)])
    while name in taken:
        name += "_"
    taken.add(name)
    if each.path not in (name, f"features.{name}", f"segments.{name}", f"values.{name}"):
        draft.put((section, name), each.path)
    return name


def _values(draft: Draft, roles: Roles | None, task: str | None, reserved: set[str]) -> list[str]:
    if not roles:
        return []
    numbers = [each for each in roles.free if each.is_numeric and not (each.is_id or each.is_time)]
    are_clicks = task == "ranking" and "item" in roles.found
    if task and not {"label", "relevance"} & roles.found.keys():
        # The numbers on a bare chargeback or click describe it, but for what a click earned.
        numbers = [each for each in numbers if are_clicks and EARNINGS & {*each.words}]
    numbers = roles.rivals["values"] = [each for each in numbers if each.name not in NO_FEATURES][:MAX_VALUES]
    taken = set(reserved)
    names = [_own_name(draft, each, taken) for each in numbers]
    if names and are_clicks:
        draft.guess(
            "values", {name: {"combine": "sum"} for name in names}, "added up over a list's clicks; 0 with none"
        )
    elif names:
        draft.guess("values", names, "numbers that come with the outcome; more is taken as better")
    return names


def _features(draft: Draft, served: Roles, taken: set[str]) -> None:
    left_out = {
        each.path: f"might be the {role}"
        for role in ("score", "prediction", "label", "items")
        for each in served.rivals.get(role, [])
    }
    chosen: dict[str, tuple[Field, str]] = {}
    for each in served.free:
        if why := _no_feature(each) or ("past the limit" if len(chosen) == MAX_FEATURES else ""):
            left_out[each.path] = why
        else:
            few = each.is_whole and len(each.counts) <= min(FEW_VALUES, len(each.values) / 5)
            chosen[_own_name(draft, each, taken)] = each, "numeric" if each.is_numeric and not few else "categorical"
    for name, (each, kind) in chosen.items():
        draft.guess(("features", name), kind, f"{len(each.counts):,} values")
    likely = [
        (not SEGMENT_WORDS & {*each.words}, each.is_numeric, len(each.counts), name)
        for name, (each, kind) in chosen.items()
        if kind == "categorical" and len(each.counts) <= MAX_SEGMENT_VALUES
    ]
    if segments := [name for unnamed, numeric, _, name in sorted(likely) if not (unnamed and numeric)][:MAX_SEGMENTS]:
        draft.guess("segments", segments, "each value gets metrics and alerts of its own")
    elif likely:
        draft.remark(f"segments: [{min(likely)[3]}]  # to give each value metrics and alerts of its own")
    for path, why in list(left_out.items())[:FEW_VALUES]:
        draft.remark(f"{path} is left out: {why}.")


def _no_feature(each: Field) -> str:
    tests = {
        "a list or an object": each.is_structure,
        "a time": each.is_time,
        "it looks like a spreadsheet's day numbers; save the column as dates": each.is_day_number,
        "numbers with units or currency signs are not read": each.is_formatted,
        "it looks like an id": each.is_id,
        "it describes the file": each.name in NO_FEATURES,
        "it might be the label": each.name in guessing.NAMES["label"].split() and each.words[:1] != ["features"],
        "it has one value": len(each.counts) == 1 and len(each.values) == each.size > FEW_VALUES,
        "text with too many values": not each.is_numeric and len(each.counts) > MAX_CATEGORIES,
    }
    return next((why for why, holds in tests.items() if holds), "")


def _fields(draft: Draft, served: Roles, outcomes: Roles | None) -> None:
    for section, roles in {"predictions": served, "outcomes": outcomes}.items():
        if not roles:
            continue
        place = (section, "fields") if outcomes else ("fields",)
        for role, each in roles.found.items():
            path = [each.path, roles.id_part.path] if role == "id" and roles.id_part else each.path
            others = ", ".join(rival.path for rival in roles.rivals.get(role, [])[:3])
            if role in roles.doubts:
                draft.ask((*place, role), path, roles.doubts[role] + f"; or {others}" * bool(others))
            elif others or path != role:
                draft.guess((*place, role), path, f"or {others}" * bool(others))
        for each in roles.fields:
            # Such a column would be read as that field.
            if (
                each.name in EVENT_FIELDS
                and each.leaf == each.path
                and each.name not in roles.found
                and each not in roles.found.values()
            ):
                draft.put((*place, each.name), None, "not used")
        time = (*place[:-1], "time")
        if pattern := date_pattern(roles.found.get("ts"), served.found.get("ts")):
            draft.ask((*time, "format"), pattern, "is the day first, or the month?")
        if lacks_zone(roles.found.get("ts"), pattern):
            draft.ask((*time, "zone"), "UTC", "the times have no zone; name theirs, such as Europe/Berlin")
    if "id" not in served.found and outcomes:
        draft.remark(
            "CHECK: no field looks like an id, which joins an outcome to its prediction. Name it under `fields`."
        )
    if "ts" not in served.found:
        draft.remark(
            "No field looks like a time, so `replay` gives totals only, and the daemon takes each event's arrival."
        )
