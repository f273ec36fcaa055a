"""Turns one model's parsed events into the Arrow tables of `Events`. This is the decoder's last step.

A bad id, timestamp, output or label rejects its event. A bad feature or segment value does not, because it is no
reason to lose the prediction.
"""

from collections import Counter
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from monitor.config.model import DEFAULT_VERSION, ModelSettings
from monitor.config.source import Filter
from monitor.core.arrays import Array, Bools, Ints
from monitor.core.times import iso
from monitor.ingest import parse, timestamps
from monitor.ingest.batch import NO_TIME, Events, Records, text_hash
from monitor.ingest.calls import row_id
from monitor.ingest.columns import Columns
from monitor.ingest.cut_lists import WARNINGS, find_cut_lists
from monitor.ingest.features import UNREADABLE, read_categories, read_numeric_features, read_segment
from monitor.ingest.fields import INPUT_PARENTS, VALUE_PARENTS
from monitor.ingest.paths import is_shared
from monitor.ingest.presence import Presence, blanked
from monitor.ingest.task_fields import OutcomeFields, PredictionFields, read_outcome_fields, read_weights
from monitor.ingest.vectors import read_vectors

ID_SEPARATOR = "\x1f"
"""Joins the parts of a composite id, so that (1, 23) and (12, 3) stay different."""
_DEFAULT_VERSION = pa.scalar(DEFAULT_VERSION, pa.string())


class ModelDecoder:
    """Decodes the events of one model."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._read_class = parse.class_reader(settings.classes, settings.ml_task.has_positive_class)

    def decode(self, columns: Columns, records: Records, indexes: Ints, latest: int) -> Events:
        """Decode the events in `columns`, which are at `indexes` in `records`.

        The result leaves out the events that `columns` rejects while they are read. An event's first problem is the one
        that is reported, so the order of reading matters. An event with a timestamp after `latest` is rejected.
        """
        for row, problem in columns.unreadable.items():
            columns.reject(row, problem.reason, problem.detail)
        is_cut = find_cut_lists(columns)
        positions = records.positions[indexes]
        arrivals = None if records.arrivals is None else records.arrivals[indexes]
        read_at = None if records.read_at is None else records.read_at[indexes]
        is_prediction = columns.mapping.kind == "prediction"

        by_unit = columns.mapping.joins_by_unit
        ids = read_ids(columns) if is_prediction or not by_unit else None
        ts = _read_times(columns, "ts", latest)
        outcome_ts = _read_times(columns, "outcome_ts", latest)
        outcome_ts = np.where(outcome_ts == NO_TIME, ts, outcome_ts)
        outcome_fields = read_outcome_fields(columns, self.settings, self._read_class)
        are_file_predictions = is_prediction and arrivals is None
        identity = self._identity_columns(columns, ids, positions, are_file_predictions)
        units = _read_hashes(columns, "unit") if is_prediction or by_unit else np.zeros(len(columns), np.uint64)
        if by_unit:
            identity["id_lo"] = np.where(units == 0, identity["id_lo"], units)
            if is_prediction:
                identity["id_hi"] = identity["id_hi"] ^ units
            # A live event with no timestamp takes its arrival time. For a row of a file, that would mean nothing.
            is_from_file = arrivals is None or records.is_history
            lacks_time = is_from_file & ((ts if is_prediction else outcome_ts) == NO_TIME)
            self._require_unit_and_time(columns, units == 0, lacks_time, are_file_predictions)
        by_outcome = identity | _time_columns(outcome_ts, arrivals, read_at, keep_untimed=records.is_history)

        if not is_prediction:
            by_outcome["event_id"] = _read_hashes(columns, "event_id")
            accepted = _accepted(columns)
            untimed = (
                np.count_nonzero(outcome_ts[accepted] == NO_TIME) if by_unit and columns.mapping.paths("ts") else 0
            )
            table = _outcome_table(outcome_fields, by_outcome, accepted, inline=False)
            counts = {"untimed_outcomes": int(untimed), WARNINGS["outcome"]: int(np.count_nonzero(is_cut & accepted))}
            return Events(None, table, +Counter(counts))

        by_outcome["event_id"] = np.zeros(len(columns), np.uint64)
        content, warnings = self._read_predictions(columns)
        content["unit"], warnings[WARNINGS["prediction"]] = units, is_cut
        if self.settings.rows.per_day:
            content["id"] = pa.array(ids, pa.string())
        predictions, accepted = pa.table(identity | _time_columns(ts, arrivals, read_at) | content), _accepted(columns)
        if not accepted.all():
            predictions = predictions.filter(accepted) if accepted.any() else None
        return Events(
            predictions,
            _outcome_table(outcome_fields, by_outcome, accepted, inline=True),
            +Counter({kind: int(np.count_nonzero(flagged & accepted)) for kind, flagged in warnings.items()}),
        )

    def _identity_columns(
        self, columns: Columns, ids: list[str | None] | None, positions: Ints, are_file_predictions: bool
    ) -> dict[str, Array]:
        """Hash the ids, and reject the events that lack one.

        A prediction in a file needs no id if it has nothing to be joined with. Its position in the file is hashed
        instead. `ids` is None for outcomes that are joined by unit.
        """
        if ids is None:
            no_id = np.zeros(len(columns), np.uint64)
            return {"id_hi": no_id, "id_lo": no_id, "position": positions}
        if not all(ids):
            is_exempt = self._needs_no_join(columns) if are_file_predictions else np.zeros(len(columns), bool)
            for row, given in enumerate(ids):
                if given is None and not is_exempt[row]:
                    columns.reject(row, "missing_id", f"the {columns.mapping.kind} has no {columns.describe('id')}")
            places = zip(ids, positions.tolist(), columns.row_numbers, strict=True)
            ids = [given or row_id(f"{ID_SEPARATOR}{position}", row) for given, position, row in places]
        high, low = hash_ids(cast(list[str], ids))
        return {"id_hi": high, "id_lo": low, "position": positions}

    def _require_unit_and_time(
        self, columns: Columns, lacks_unit: Bools, lacks_time: Bools, are_file_predictions: bool
    ) -> None:
        """Reject the events that a join by unit cannot place. As for ids, some predictions in files are exempt."""
        for name, is_missing in {"unit": lacks_unit, "ts": lacks_time}.items():
            if is_missing.any():
                is_exempt = self._needs_no_join(columns) if are_file_predictions else np.zeros(len(columns), bool)
                detail = f"the {columns.mapping.kind} has no {columns.describe(name)}, which `join_on: unit` needs"
                for row in np.flatnonzero(is_missing & ~is_exempt).tolist():
                    columns.reject(row, f"missing_{name}", detail)

    def _needs_no_join(self, columns: Columns) -> Bools:
        """Return whether each prediction needs no join, because its outcome is inline or its model expects none."""
        if not self.settings.expects_outcomes:
            return np.ones(len(columns), bool)
        names = ("label", "relevance", *self.settings.values)
        return np.asarray(np.any([columns.has(name, VALUE_PARENTS) for name in names], axis=0))

    def _read_predictions(self, columns: Columns) -> tuple[dict[str, Any], dict[str, Bools]]:
        """Return the columns that only predictions have, and the rows that each kind of data warning applies to."""
        settings = self.settings
        versions = _read_names(columns, "version", pa.repeat(_DEFAULT_VERSION, len(columns)))
        outputs = settings.ml_task.decode(PredictionFields(columns, settings, versions, self._read_class))
        table = {
            "version": versions,
            "arm": _read_names(columns, "arm", versions),
            "served": outputs.served.astype(np.int16),
            "output": pa.FixedSizeListArray.from_arrays(outputs.output.ravel(), outputs.output.shape[1]),
        }
        if settings.weight:
            table["weight"] = np.nan_to_num(read_weights(columns, settings.weight), nan=1)
        if settings.labels.possible_where:
            table["unlabellable"] = ~_matches(columns, settings.labels.possible_where)
        for index, name in enumerate(settings.segments):
            table[f"segment_{index}"] = read_segment(columns, name)
        numeric = [name for name, kind in settings.features.items() if kind == "numeric"]
        numbers = read_numeric_features(columns, numeric).reshape(len(numeric), len(columns))
        for index, (name, kind) in enumerate(settings.features.items()):
            if kind == "numeric":
                table[f"feature_{index}"] = numbers[numeric.index(name)]
            elif kind == "embedding":
                table[f"feature_{index}"] = read_vectors(columns.raw(name, INPUT_PARENTS))
            else:
                table[f"feature_{index}"] = read_categories(columns, name)
        warnings = outputs.data_warnings | {"unreadable_features": np.any(numbers == UNREADABLE, axis=0)}
        if columns.has_protobuf:
            warnings |= plain_field_warnings(columns, settings.weight)
        if settings.covariate_fields:
            covariates = read_numeric_features(columns, [*settings.covariate_fields])
            warnings["unreadable_covariates"] = np.any(covariates == UNREADABLE, axis=0)
            for index, values in enumerate(covariates):
                table[f"covariate_{index}"] = np.where(values == UNREADABLE, np.nan, values)
        return table, warnings


def plain_field_warnings(columns: Columns, weight: str | None) -> dict[str, Bools]:
    """Mark, by kind of data warning, the predictions in which a plain Protobuf field's value was ignored."""
    is_unread = np.zeros(len(columns), bool)
    for name in columns.mapping.outcome_fields:
        if Presence.SENT in columns.mapping.counts_as_missing(name):
            is_unread |= columns.presence(name, VALUE_PARENTS) == Presence.SENT
    warnings = {"unread_inline_outcomes": is_unread}
    if weight:
        warnings["unset_weights"] = columns.is_zero_by_default(weight)
    return warnings


def read_ids(columns: Columns, name: str = "id") -> list[str | None]:
    """Return each event's id as text, or None if the id or any part of a composite id is missing.

    `name` is the field to read: `id`, `unit` or `event_id`. An id that is a whole call's gets the number of the row.
    The rows of a call do share their unit.
    """
    reason, paths = f"bad_{name}", columns.mapping.paths(name)
    parser = parse.joined_unit if name == "unit" and columns.mapping.joins_by_unit else parse.optional_id
    parts = [columns.parsed(columns.at_path(path), parser, reason, path) for path in paths]
    source = columns.mapping.source
    own: list[str | None] = parts[0] if parts else [None] * len(columns)
    if parts and columns.has_protobuf:
        # One part of a composite id may well be 0.
        own = parts[0] = blanked(own, np.logical_and.reduce([*map(columns.is_zero_by_default, paths)]))
    if len(parts) > 1:
        ids = own = [None if None in row else ID_SEPARATOR.join(row) for row in zip(*parts, strict=True)]
    elif source.is_plain:
        return own
    else:
        whose = "message" if source.format == "plain" else "envelope"
        ids = columns.parsed(columns.with_defaults(name, own), parser, reason, f"the {whose}'s {name}")
    if not source.has_rows or name == "unit":
        return ids
    of_call = all(map(is_shared, paths))
    numbered = zip(ids, own, columns.row_numbers, strict=True)
    return [row_id(text, row) if of_call or given is None else text for text, given, row in numbered]


def hash_ids(ids: list[str]) -> tuple[Array, Array]:
    """Return the two halves of each id's 128-bit hash."""
    halves = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, map(str.encode, ids))), "<u8")
    return halves[::2], halves[1::2]


def _matches(columns: Columns, wanted: Filter) -> Bools:
    """Return whether each event has one of the wanted values at every path."""
    matches = np.ones(len(columns), bool)
    for path, allowed in wanted.items():
        is_allowed = set(map(parse.normalize, allowed)).__contains__
        matches &= np.fromiter(map(is_allowed, columns.normalized(path)), bool, len(columns))
    return matches


def _read_names(columns: Columns, field: str, otherwise: pa.Array) -> pa.Array:
    if columns.is_absent_from_batch(field):
        return otherwise
    names = pa.array(columns.read(field, parse.version), pa.string())
    return pc.coalesce(names, otherwise) if names.null_count else names


def _read_hashes(columns: Columns, name: str) -> Array:
    """Return the hashes of a field that holds an id, with 0 where it is missing."""
    if columns.is_absent_from_batch(name):
        return np.zeros(len(columns), np.uint64)
    return np.array([text_hash(text) if text else 0 for text in read_ids(columns, name)], np.uint64)


def _read_times(columns: Columns, name: str, latest: int) -> Ints:
    """Return a field of timestamps, with NO_TIME where it is missing. Reject the events that are after `latest`."""
    if columns.is_absent_from_batch(name):
        return np.full(len(columns), NO_TIME)
    values, setting = columns.raw(name), columns.mapping.time
    times, odd_rows = timestamps.parse_usual_times(values, setting)
    if odd_rows:
        parser, field = timestamps.timestamp_parser(setting), columns.describe(name)
        parsed = columns.parsed([values[row] for row in odd_rows], parser, f"bad_{name}", field, odd_rows)
        times[odd_rows] = [NO_TIME if time is None else time for time in parsed]
    for row in np.flatnonzero(times > latest).tolist():
        detail = f"{columns.describe(name)}: {iso(int(times[row]))} is more than an hour ahead of the daemon's clock"
        columns.reject(row, "future_ts", detail)
    return times


def _time_columns(ts: Ints, arrivals: Ints | None, read_at: Ints | None, keep_untimed: bool = False) -> dict[str, Ints]:
    """Return the columns `ts`, `arrival` and `lag`.

    An event with no timestamp takes its arrival time, unless `keep_untimed`. An untimed outcome is never late, is
    superseded by any outcome with a timestamp, and is recognized as a duplicate when it is sent again.

    `lag` runs from the arrival until the daemon received the event. A producer may set a Kafka record's time to the
    event's timestamp, so a live event counts as received when it was read. On a backlog, the best guess is the later of
    the event's timestamp and its record's time.
    """
    no_lag = np.zeros(len(ts), np.int64)
    if arrivals is None:
        return {"ts": ts, "arrival": ts, "lag": no_lag}
    lag = no_lag if read_at is None else np.where(read_at == NO_TIME, np.maximum(ts, arrivals), read_at) - arrivals
    return {"ts": ts if keep_untimed else np.where(ts == NO_TIME, arrivals, ts), "arrival": arrivals, "lag": lag}


def _accepted(columns: Columns) -> Bools:
    accepted = np.ones(len(columns), bool)
    accepted[list(columns.problems)] = False
    return accepted


def _outcome_table(fields: OutcomeFields, by_event: dict[str, Array], accepted: Bools, inline: bool) -> pa.Table | None:
    """Build a table with a row for each outcome field of the accepted events, or return None if there are none.

    The columns in `by_event` have one value per event, which is repeated for each of the event's outcome fields.
    """
    row, field_id, value = fields.select(accepted[fields.row])
    if not len(row):
        return None
    own = {
        "field_id": field_id,
        "value": value,
        # Event indexes start at 0, so the -1 makes the very first outcome field count as a first too.
        "first": np.diff(row, prepend=-1) > 0,
        "inline": np.full(len(row), inline),
    }
    return pa.table({name: column[row] for name, column in by_event.items()} | own)
