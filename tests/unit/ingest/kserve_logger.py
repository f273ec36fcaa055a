"""Wraps bodies as KServe's logger does. The logger is a Go program, so this follows its source."""

import base64
import json
from pathlib import Path

RECORDED = json.loads((Path(__file__).with_name("recorded") / "kserve.json").read_text())["calls"]
TIME = "2026-03-04T14:05:09.123456789Z"
TYPE = "org.kubeflow.serving.inference.{}"


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def recorded(name):
    """Return the request, the response and the content type of a call that KServe's own server has answered."""
    call = RECORDED[name]
    return base64.b64decode(call["request"]), base64.b64decode(call["response"]), call["content_type"]


def attributes(half, **own):
    usual = {"specversion": "1.0", "type": TYPE.format(half), "id": "order-17", "time": TIME, "metadata": "{}"}
    return usual | {"inferenceservicename": "m", "namespace": "shop", "component": "predictor"} | own


def headers(half, content_type="application/json", prefix="ce-", **own):
    named = {prefix + name: value for name, value in attributes(half, **own).items()}
    return named | ({"content-type": content_type} if content_type else {})


def structured(half, body, content_type="application/json", **own):
    data = {"data": body} if isinstance(body, dict) else {"data_base64": base64.b64encode(body).decode()}
    return attributes(half, **own) | {"datacontenttype": content_type} | data


def record(half, body, content_type="application/json", **own):
    """Return what the logger writes to a bucket."""
    given = attributes(half, **own)
    return {
        **{"reqType": given["type"], "occurrenceTime": given["time"], "contentType": content_type or ""},
        **{"inferenceService": given["inferenceservicename"], "bytes": base64.b64encode(as_bytes(body)).decode()},
        **{name: given[name] for name in ("id", "namespace", "component")},
        **{name: json.loads(given.get(name, "null")) for name in ("metadata", "annotations")},
    }


def tensor(name, shape, data, datatype="FP64"):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}
