"""Records what KServe's own model server answers to its own client's requests, in kserve.json.

The SDK is large, so it is no dependency. The file was made with kserve 0.21.0. To make it again:

    python -m venv VENV && VENV/bin/pip install kserve==0.21.0
    VENV/bin/python tests/unit/ingest/recorded/record_kserve.py
"""

import asyncio
import base64
import json
import socket
from importlib.metadata import version
from pathlib import Path

import httpx
import kserve
import numpy as np
import pandas as pd
import uvicorn
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer
from kserve.utils.utils import from_np_dtype, get_predict_input, get_predict_response

ROWS = np.array([[12.5, 3], [80, 41], [50, 7]], np.float32)
"""Each row is an amount and an age. Every model's score is the amount divided by 100."""
ANSWERS = {
    "score": lambda score: score,
    "proba": lambda score: np.stack([1 - score, score], axis=1),
    "class": lambda score: (score >= 0.5).astype(np.int64),
    "word": lambda score: ["fraud" if each >= 0.5 else "ok" for each in score],
    "frame": lambda score: pd.DataFrame({"risk": score, "flag": (score >= 0.5).astype(np.int64)}),
}


class Model(kserve.Model):
    def __init__(self, name):
        super().__init__(name)
        self.ready = True

    async def get_input_types(self):
        return [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]

    async def get_output_types(self):
        return [{"name": "output-0", "datatype": "FP64", "shape": [-1]}]

    def predict(self, payload, headers=None):
        amounts = pd.DataFrame(get_predict_input(payload)).iloc[:, 0].to_numpy(np.float64)
        return get_predict_response(payload, ANSWERS[self.name](amounts / 100), self.name)


def v2(tensors, binary=False):
    """Return the body and the headers that the SDK's client would send."""
    inputs = [kserve.InferInput(name, [*array.shape], from_np_dtype(array.dtype)) for name, array in tensors.items()]
    for tensor, array in zip(inputs, tensors.values(), strict=True):
        tensor.set_data_from_numpy(array, binary_data=binary)
    parameters = {"binary_data_output": binary} | ({"content_type": "pd"} if len(tensors) > 1 else {})
    body, length = kserve.InferRequest("m", inputs, request_id="order-17", parameters=parameters).to_rest()
    if length is None:
        return as_json(body)
    return body, {"content-type": "application/octet-stream", "inference-header-content-length": str(length)}


def as_json(body):
    return json.dumps(body).encode(), {"content-type": "application/json"}


def calls():
    columns = {"amount": ROWS[:, 0], "age": ROWS[:, 1].astype(np.int32), "country": np.array(["BR", "DE", "Ö"], object)}
    for model in ANSWERS:
        yield f"v1 {model}", f"/v1/models/{model}:predict", *as_json({"instances": ROWS.tolist()})
        yield f"v2 {model}", f"/v2/models/{model}/infer", *v2({"x": ROWS})
        yield f"binary {model}", f"/v2/models/{model}/infer", *v2({"x": ROWS}, binary=True)
    frame = pd.DataFrame(columns)
    yield "v1 columns", "/v1/models/score:predict", *as_json({"inputs": [frame.to_dict("list")]})
    yield "v1 indexed columns", "/v1/models/score:predict", *as_json({"inputs": [frame.to_dict()]})
    yield "v1 records", "/v1/models/score:predict", *as_json({"instances": [frame.to_dict("records")]})
    yield "v2 columns", "/v2/models/score/infer", *v2(columns)
    yield "binary columns", "/v2/models/score/infer", *v2(columns, binary=True)
    yield "binary FP16", "/v2/models/score/infer", *v2({"x": ROWS.astype(np.float16)}, binary=True)
    nested = {"inputs": [{"name": "x", "shape": [3, 2], "datatype": "FP32", "data": ROWS.tolist()}]}
    yield "v2 nested without id", "/v2/models/score/infer", *as_json(nested)
    for path in ("/", "/v1/models", "/v1/models/score", "/v2", "/v2/health/live", "/v2/health/ready", "/v2/models"):
        yield f"GET {path}", path, b"", {}
    for path in ("/v2/models/score", "/v2/models/score/ready"):
        yield f"GET {path}", path, b"", {}


async def record():
    server = kserve.ModelServer(enable_grpc=False)
    for name in ANSWERS:
        server.register_model(Model(name))
    rest = RESTServer("kserve.model_server:app", server.dataplane, server.model_repository_extension, http_port=0)
    rest.create_application()
    listener, recorded = socket.create_server(("127.0.0.1", 0)), {}
    serving = asyncio.create_task(uvicorn.Server(uvicorn.Config(app, lifespan="off")).serve([listener]))
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False) as client:
        for name, path, body, headers in calls():
            reply = await client.request("POST" if body else "GET", path, content=body, headers=headers)
            reply.raise_for_status()
            request, response = (base64.b64encode(half).decode() for half in (body, reply.content))
            recorded[name] = {"content_type": headers.get("content-type"), "request": request, "response": response}
    serving.cancel()
    text = json.dumps({"kserve": version("kserve"), "calls": recorded}, indent=1)
    Path(__file__).with_name("kserve.json").write_text(f"{text}\n")


if __name__ == "__main__":
    asyncio.run(record())
