"""Writes one seeded stream of calls as each serving platform logs it, and as plain events."""

import base64
import json
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from monitor.core.times import HOUR, MINUTE, SECOND, iso
from tests.driver import START

INPUTS = ("amount", "age", "country")


class Row(NamedTuple):
    id: str
    inputs: list
    score: float
    label: int


class Call(NamedTuple):
    id: str
    ts: int
    rows: list[Row]

    @property
    def labelled_at(self):
        """The last second of an hour, which is when SageMaker's ground truth is dated."""
        return (self.ts // HOUR + 3) * HOUR - SECOND

    @property
    def inputs(self):
        return [row.inputs for row in self.rows]

    @property
    def named_inputs(self):
        return [dict(zip(INPUTS, row.inputs, strict=True)) for row in self.rows]

    @property
    def scores(self):
        return [row.score for row in self.rows]


def make_calls(count, gap=MINUTE):
    random, calls = np.random.default_rng(0), []
    for at in range(count):
        size, rows = int(random.choice([1, 1, 2, 3])), []
        for row in range(size):
            label = int(random.random() < 0.3)
            score = round(1 / (1 + np.exp(-random.normal(2 * label - 1))).item(), 4)
            inputs = [round(random.lognormal(3), 2), int(random.integers(18, 90)), str(random.choice(["DE", "BR"]))]
            rows.append(Row(f"order-{at}:{row}" if size > 1 else f"order-{at}", inputs, score, label))
        calls.append(Call(f"order-{at}", START + at * gap, rows))
    return calls


def write_files(folder, lines):
    """Writes pairs of a relative path and a message."""
    by_path = defaultdict(list)
    for path, message in lines:
        by_path[folder / path].append(json.dumps(message) + "\n")
    for path, texts in by_path.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(texts))
    return folder


def hour_folder(time):
    return f"{datetime.fromtimestamp(time / SECOND, UTC):%Y/%m/%d/%H}"


def plain(calls, **more):
    for call in calls:
        for row, features in zip(call.rows, call.named_inputs, strict=True):
            event = {"id": row.id, "ts": iso(call.ts), "score": row.score, "features": features}
            yield f"{hour_folder(call.ts)}.jsonl", event | more


def labels(calls):
    for call in calls:
        for row in call.rows:
            yield (
                f"{hour_folder(call.labelled_at)}.jsonl",
                {"id": row.id, "ts": iso(call.labelled_at), "label": row.label},
            )


def as_csv(rows):
    return {"encoding": "CSV", "data": "".join(",".join(map(str, row)) + "\n" for row in rows)}


def as_json(value):
    return {"encoding": "JSON", "data": json.dumps(value)}


def captures(calls, request, response, endpoint="fraud"):
    for call in calls:
        halves = {"endpointInput": request(call), "endpointOutput": response(call)}
        about = {"eventId": f"e-{call.ts}", "inferenceId": call.id, "inferenceTime": iso(call.ts)}
        record = {"captureData": halves, "eventMetadata": about, "eventVersion": "0"}
        yield f"{endpoint}/blue/{hour_folder(call.ts)}/a.jsonl", record


def ground_truth(calls):
    for call in calls:
        for row in call.rows:
            record = {"groundTruthData": as_csv([[row.label]]), "eventMetadata": {"eventId": row.id}}
            yield f"{hour_folder(call.labelled_at)}/a.jsonl", record


def _halves(call, request, response):
    both = [("request", request(call)), ("response", response(call))]
    return both[::-1] if call.ts % 7 < 3 else both


def bucket_records(calls, request, response, component="predictor"):
    for call in calls:
        for half, body in _halves(call, request, response):
            record = {
                "id": call.id,
                "reqType": f"org.kubeflow.serving.inference.{half}",
                "bytes": base64.b64encode(json.dumps(body).encode()).decode(),
                "contentType": "application/json",
                "inferenceService": "fraud",
                "namespace": "shop",
                "component": component,
                "occurrenceTime": iso(call.ts),
            }
            yield f"shop/fraud/{component}/{call.id}-{half}.json", record


def cloud_events(calls, request, response, **attributes):
    for call in calls:
        for half, body in _halves(call, request, response):
            event = {"specversion": "1.0", "type": f"org.kubeflow.serving.inference.{half}", "id": call.id}
            event |= {"time": iso(call.ts), "inferenceservicename": "fraud", "component": "predictor", "data": body}
            yield "events.jsonl", event | {name: make(call) for name, make in attributes.items()}


def tensor(name, rows):
    return {
        "name": name,
        "shape": [len(rows), len(rows[0])],
        "datatype": "FP32",
        "data": [x for row in rows for x in row],
    }


def bentoml(calls, zone, versions=("k3x7",), has_id=True, monitor="fraud"):
    """The score is in the column `p_bad`, and the amount in `risk_score`, so only the schema tells them apart."""
    columns = [("risk_score", "feature", "numerical"), ("age", "feature", "categorical")]
    columns += [("country", "feature", "categorical"), ("p_bad", "prediction", "numerical")]
    if has_id:
        columns.append(("order", "feature", "categorical"))
    described = [dict(zip(("name", "role", "type"), column, strict=True)) for column in columns]
    for version in versions:
        yield f"{monitor}/schema/schema.1.log", {"meta_data": {"bento_version": version}, "columns": described}
    for at, call in enumerate(calls):
        local = datetime.fromtimestamp(call.ts / SECOND, ZoneInfo(zone)).replace(tzinfo=None).isoformat()
        for row in call.rows:
            own = dict(zip([name for name, _, _ in columns], [*row.inputs, row.score, row.id], strict=False))
            added = {"timestamp": local, "request_id": str(10**18 + at), "trace_id": str(10**30 + at)}
            yield f"{monitor}/data/data.{1 + at % 2}.log", own | added
