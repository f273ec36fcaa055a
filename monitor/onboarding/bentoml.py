"""Reads what BentoML's schema files say about its monitoring logs, for `init`.

The rows in `MONITOR/data/data.WORKER.log` are plain events. Their columns' roles are only in
`MONITOR/schema/schema.WORKER.log`, to which a worker adds a line each time it starts.
"""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tzlocal

from monitor.config.source import Time
from monitor.core.errors import UserError
from monitor.ingest.batch import Document
from monitor.ingest.envelopes import LINE
from monitor.ingest.files.location import DataFile
from monitor.ingest.files.reader import Files
from monitor.onboarding.draft import Draft
from monitor.onboarding.profile import FieldProfile
from monitor.onboarding.roles import USUAL_NAMES, Roles, is_named_unit
from monitor.onboarding.samples import ANY

TIMESTAMP, REQUEST_ID, TRACE_ID = OWN_COLUMNS = ("timestamp", "request_id", "trace_id")
"""The columns that BentoML adds to each row. A user's column with one of these names gains a trailing underscore."""
MAX_SCHEMA_FILES = 64
_DATA_FILE = re.compile(r"data\.(\d+)\.log.*")
_KINDS = {"numerical": "numeric", "categorical": "categorical"}
_NO_VERSION = "not available"
"""The version of a service that runs from its source, and not from a built Bento."""


@dataclass
class Schema:
    """What a monitor's schema files say. If several lines describe one column, the last is used."""

    name: str = ""
    roles: dict[str, str] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    versions: list[str] = field(default_factory=list)

    def with_role(self, role: str) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]


def read_schema(files: Sequence[DataFile], messages: list[Document]) -> Schema | None:
    """Returns the schema if the messages are BentoML's. Raises UserError if the files are of several monitors.

    Files that were copied without their schema get one that has no roles.
    """
    if 2 * sum(message.keys() >= {*OWN_COLUMNS} for message in messages) <= len(messages):
        return None
    wanted: dict[str, DataFile] = {}
    for file in files:
        folder, name = posixpath.split(file.path if file.bucket else Path(file.path).absolute().as_posix())
        if worker := _DATA_FILE.fullmatch(name):
            wanted[posixpath.join(posixpath.dirname(folder), "schema", f"schema.{worker[1]}.log")] = file
    if not wanted:
        return None
    # Each pod may have a folder of its own, so only the last part of a monitor's path is its name.
    monitors = {posixpath.basename(folder): folder for folder in (path.rsplit("/", 2)[0] for path in wanted)}
    found = [each for path, file in [*wanted.items()][-MAX_SCHEMA_FILES:] if (each := _beside(path, file))]
    if len(monitors) > 1:
        raise UserError(
            f"These are the logs of {len(monitors)} BentoML monitors, whose rows do not say which is which. Give the "
            f"folder of one: {', '.join([*monitors][:10])}."
        )
    schema = Schema(next(iter(monitors)) if found else "")
    found.sort(key=lambda file: file.modified)
    for records in Files([(file, "prediction") for file in found], ANY).read():
        for line in records.payloads:
            if isinstance(line, dict):
                _add_line(schema, line)
    return schema


def _beside(path: str, data: DataFile) -> DataFile | None:
    """Returns the file at a path on the disk or in the bucket of `data`, if there is one."""
    with suppress(UserError):
        found = data.bucket.find(path) if data.bucket else DataFile.at(Path(path))
        return found and DataFile(path, found.size, found.modified, data.bucket, is_named=False)
    return None


def _add_line(schema: Schema, line: Document) -> None:
    about, columns = line.get("meta_data"), line.get("columns")
    version = about.get("bento_version") if isinstance(about, dict) else None
    if isinstance(version, str) and version not in (_NO_VERSION, *schema.versions):
        schema.versions.append(version)
    for column in columns if isinstance(columns, list) else ():
        if isinstance(column, dict) and isinstance(name := column.get("name"), str):
            name += "_" if name in OWN_COLUMNS else ""
            schema.roles[name] = str(column.get("role"))
            if kind := _KINDS.get(str(column.get("type"))):
                schema.kinds[name] = kind


def apply_schema(schema: Schema, predictions: Roles, outcomes: Roles | None) -> None:
    """Assigns the label, and keeps the features and BentoML's own ids from every role.

    BentoML has no role for an id, a time or a version, so these are logged as features, and stay free.
    """
    by_path = {column.path: column for column in predictions.unassigned}
    if not outcomes:
        predictions.assign("label", [by_path[name] for name in schema.with_role("target") if name in by_path])
    features = [by_path[name] for name in schema.with_role("feature") if name in by_path]
    predictions.reserved["inputs"] = [column for column in features if not _may_have_a_role(column)]
    predictions.reserved["targets"] = [by_path[name] for name in schema.with_role("target") if name in by_path]
    predictions.reserved["calls"] = [by_path[name] for name in (REQUEST_ID, TRACE_ID) if name in by_path]
    if outcomes and (request := by_path.get(REQUEST_ID)) and request.is_unique:
        shared = [other for other in outcomes.unassigned if other.counts.keys() & request.counts]
        if shared and all(column.name not in USUAL_NAMES["id"] for column in features):
            predictions.assign("id", [request])
            outcomes.assign("id", shared[:1])
            predictions.questions["id"] = "the rows of one `log_batch` would share this; if you batch, log an id"


def _may_have_a_role(column: FieldProfile) -> bool:
    is_named = column.name in USUAL_NAMES["arm"] or "version" in column.words
    return is_named or column.is_id or column.is_time or is_named_unit(column)


def draft_id(draft: Draft, keys: tuple[str, ...], predictions: Roles) -> None:
    """Writes an id for rows that have none of their own. `keys` lead to the section `fields`."""
    if "id" in {*predictions.assigned, *predictions.parts}:
        return
    draft.ask(
        (*keys, "id"),
        [TIMESTAMP, TRACE_ID, LINE],
        "the rows have no id, and those of a batch share request_id. No outcome can name this id: log your own",
    )


def draft_version(draft: Draft, schema: Schema, predictions: Roles) -> None:
    """Says that the rows count as one version, unless they have a column for it. Only the schema names the Bento."""
    if "version" in predictions.assigned:
        return
    advice = "To tell them apart, log bentoml.server_context.bento_version as the column `version`."
    if len(schema.versions) > 1:
        listed = ", ".join(schema.versions[-5:])
        draft.ask_in_comment(f"the versions {listed} wrote these rows, and a row does not say which. {advice}")
    elif schema.versions:
        draft.comment(
            f"The rows are of the version {schema.versions[0]}, and later versions would be mixed in. {advice}"
        )


def zone_question() -> tuple[str, str]:
    """Returns the zone to draft for BentoML's `timestamp`, and what to ask about it."""
    zone = "UTC"
    with suppress(LookupError, ValueError, OSError):
        zone = Time(zone=tzlocal.get_localzone_name()).zone or zone
    return zone, "BentoML logs in its server's time zone. This is this machine's zone; a container usually has UTC"
