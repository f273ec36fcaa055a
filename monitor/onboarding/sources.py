"""Drafts the settings that say how a model's messages are read, for `init`: `format`, `each`, `where` and `columns`."""

from monitor.config.source import Format
from monitor.core.errors import UserError
from monitor.ingest import parse
from monitor.onboarding.draft import Draft
from monitor.onboarding.roles import Roles
from monitor.onboarding.unpacking import Sample

_WHY: dict[Format, str] = {
    "kserve": "the events are those of KServe's logger",
    "sagemaker": "the records are SageMaker's",
}
_HOW_TO_NAME_A_CALL: dict[Format, str] = {
    "kserve": "The caller must send the header Ce-Id or V2's `id`. ",
    "sagemaker": "Ground truth's eventId must be the call's InferenceId, or else its eventId. ",
}


def require_events(sample: Sample) -> None:
    """Raises UserError if the sample's messages hold no event."""
    if sample.rows:
        return
    if sample.problems:
        cause = sample.problems[0]
    elif sample.layout.format == "kserve":
        cause = "it has no response; set the logger's `mode` to `all`"
    else:
        cause = "its messages are empty"
    raise UserError(f"The sample has no {sample.kind} that can be read: {cause}.")


def draft_layout(draft: Draft, sample: Sample) -> None:
    section, (format_name, each, doubt) = f"{sample.kind}s", sample.layout
    if format_name != "plain":
        draft.guess((section, "format"), format_name, _WHY.get(format_name, "from the events' envelope"))
    if each and doubt:
        draft.ask((section, "each"), each, f"each element was taken as one {sample.kind}; {doubt}")
    elif each:
        draft.guess((section, "each"), each, f"each element is one {sample.kind}")
    if sample.where:
        draft.guess((section, "where"), sample.where, "the sample has no predictor's events")
    if sample.columns:
        example = parse.short_repr(next([*row["features"].values()] for row in sample.rows if "features" in row))
        what = f"name the inputs in their order, here and wherever they are used below; a row is {example}"
        draft.ask((section, "columns"), [*sample.columns], what)
    elif sample.is_from_platform and sample.kind == "prediction" and not _has_inputs(sample):
        draft.comment("The sample has no inputs in CSV or JSON, so there are no features.")


def _has_inputs(sample: Sample) -> bool:
    return any(row.get("features") or row.get("input") is not None for row in sample.rows)


def ask_if_nothing_joins(draft: Draft, sample: Sample, predictions: Roles, outcomes: Roles) -> None:
    """Asks about the ids if the rows of calls meet no outcome. The format chooses those ids, so they may surprise."""
    own, other = predictions.assigned.get("id"), outcomes.assigned.get("id")
    if not sample.has_rows or not (own and other):
        return
    if not own.counts.keys() & other.counts.keys():
        first, second = (parse.short_repr(next(iter(column.counts))) for column in (own, other))
        draft.ask_in_comment(
            f"no outcome matches a prediction. Predictions have ids such as {first}, and outcomes such as {second}. "
            f"{_HOW_TO_NAME_A_CALL.get(sample.layout.format, '')}A call with several rows has the ids ID:0, ID:1, ..."
        )
