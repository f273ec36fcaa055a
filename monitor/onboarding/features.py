"""Drafts a model's features and segments for `init`, from the fields that have no other role."""

from collections.abc import Mapping

from monitor.config.model import MAX_FEATURES
from monitor.config.sections import Segment
from monitor.onboarding.draft import Draft
from monitor.onboarding.embeddings import embedding_length
from monitor.onboarding.profile import FieldProfile
from monitor.onboarding.roles import FEW_VALUES, NOT_FEATURES, USUAL_NAMES, Roles
from monitor.onboarding.timing import follows_calendar

MAX_CATEGORIES = 200
"""A text field with more distinct values is not used as a feature."""
MAX_SEGMENTS, MAX_SEGMENT_VALUES = 2, 100
"""How many segments to suggest, and how many values a segment may have."""
SEGMENT_WORDS = {"country", "region", "city", "market", "device", "platform", "channel", "segment", "tier", "language"}
"""A feature whose path has one of these words is preferred as a segment."""


def claim_name(draft: Draft, column: FieldProfile, taken: set[str], section: str = "fields") -> str:
    """Returns an unused name for a field, adds it to `taken`, and writes the path if it is not the name's default."""
    name = column.leaf if column.leaf not in taken else "_".join([*column.words, "x"][: max(len(column.words), 2)])
    while name in taken:
        name += "_"
    taken.add(name)
    if column.path not in (name, f"features.{name}", f"segments.{name}", f"values.{name}"):
        draft.put((section, name), column.path)
    return name


def draft_features(
    draft: Draft, predictions: Roles, taken: set[str], times: dict[int, int], kinds: Mapping[str, str]
) -> None:
    """Writes the unassigned fields as features, picks segments among them, and says why any field is left out.

    `kinds` has the kinds that the log itself declares, by path.
    """
    left_out = {
        column.path: f"might be the {role}"
        for role in ("score", "prediction", "label", "items")
        for column in predictions.alternatives.get(role, [])
    }
    for column in (*predictions.reserved["decision"], *predictions.reserved["hold-out"]):
        left_out[column.path] = "it says what was done with the prediction"
    horizons = {claim_name(draft, column, taken): len(column.counts) for column in predictions.reserved["horizon"]}
    chosen: dict[str, tuple[FieldProfile, str]] = {}
    room = MAX_FEATURES - len(predictions.reserved["embeddings"])
    for column in predictions.unassigned:
        if why := _why_no_feature(column, times, column.path in kinds) or (
            "the model has the maximum number of features" if len(chosen) == room else ""
        ):
            left_out[column.path] = why
        else:
            is_numeric_category = column.is_whole and len(column.counts) <= min(FEW_VALUES, len(column.values) / 5)
            kind = "numeric" if column.is_numeric and not is_numeric_category else "categorical"
            if column.is_numeric and len(column.counts) <= MAX_CATEGORIES:
                kind = kinds.get(column.path, kind)
            chosen[claim_name(draft, column, taken)] = column, kind
    for name, (column, kind) in chosen.items():
        draft.guess(("features", name), kind, f"{len(column.counts):,} values")
    for column in predictions.reserved["embeddings"]:
        draft.guess(
            ("features", claim_name(draft, column, taken)), "embedding", f"{embedding_length(column):,} numbers"
        )
    _draft_segments(draft, chosen, horizons)
    for path, why in list(left_out.items())[:FEW_VALUES]:
        draft.comment(f"{path} is left out: {why}.")


def _draft_segments(draft: Draft, features: dict[str, tuple[FieldProfile, str]], horizons: dict[str, int]) -> None:
    """Picks segments among the features. A forecast's horizon, given with its number of values, is always one."""
    # Sorting these puts first the usual segment names, then text before numbers, then the fewest values.
    segment_candidates = [
        (not SEGMENT_WORDS & {*column.words}, column.is_numeric, len(column.counts), name)
        for name, (column, kind) in features.items()
        if kind == "categorical" and len(column.counts) <= MAX_SEGMENT_VALUES
    ]
    likely = [name for unnamed, numeric, _, name in sorted(segment_candidates) if not (unnamed and numeric)]
    first = [{name: {"max": count}} if count > Segment().max else name for name, count in horizons.items()]
    if segments := [*first, *likely][:MAX_SEGMENTS]:
        draft.guess("segments", segments, "each value gets metrics and alerts of its own")
    elif segment_candidates:
        draft.comment(f"segments: [{min(segment_candidates)[3]}]  # to give each value metrics and alerts of its own")


def _why_no_feature(column: FieldProfile, times: dict[int, int], is_declared: bool) -> str:
    """Returns the reason to leave a field out, or "" if it can be a feature."""
    tests = {
        "it is too long for an embedding, or there are too many embeddings": embedding_length(column) > 0,
        "it is a list or an object": column.is_structure,
        "it is a timestamp": column.is_time,
        "it looks like a spreadsheet's day numbers; save the column as dates": column.is_day_number,
        "numbers with units or currency signs are not read": column.is_formatted,
        "it looks like an id": column.is_id,
        "it describes the file": column.name in NOT_FEATURES,
        "it might be the label": column.name in USUAL_NAMES["label"] and not column.is_input and not is_declared,
        "it has one value": len(column.counts) == 1 and len(column.values) == column.size > FEW_VALUES,
        "it is text with too many values": not column.is_numeric and len(column.counts) > MAX_CATEGORIES,
        "it follows the calendar, so each new value would look like a fault": follows_calendar(column, times),
    }
    return next((why for why, holds in tests.items() if holds), "")
