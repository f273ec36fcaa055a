"""Writes records as SageMaker's developer guide describes them. No endpoint of SageMaker's made any of them."""

import base64
import json

CONTENT_TYPES = {"CSV": "text/csv", "JSON": "application/json"}


def as_csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def half(data, content_type=None):
    """Text is CSV, bytes are Base64 with their content type, and anything else is JSON."""
    if isinstance(data, bytes):
        return {"observedContentType": content_type, "encoding": "BASE64", "data": base64.b64encode(data).decode()}
    encoding, text = ("CSV", data) if isinstance(data, str) else ("JSON", json.dumps(data))
    return {"observedContentType": CONTENT_TYPES[encoding], "encoding": encoding, "data": text}


def capture(given, output, **metadata):
    """Each half is None if it is switched off, what `half` takes, or what `half` returns."""
    halves = {"Input": given, "Output": output}
    return {
        "captureData": {
            f"endpoint{name}": (data if isinstance(data, dict) and "encoding" in data else half(data))
            | {"mode": name.upper()}
            for name, data in halves.items()
            if data is not None
        },
        "eventMetadata": {"eventId": "call", "inferenceTime": "2026-01-01T00:00:00Z"} | metadata,
        "eventVersion": "0",
    }


def ground_truth(event_id, data, encoding="CSV"):
    return {
        "groundTruthData": {"data": data, "encoding": encoding},
        "eventMetadata": {"eventId": event_id},
        "eventVersion": "0",
    }
