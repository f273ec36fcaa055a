"""Records what BentoML's default monitor writes, into `monitoring/`, and what the caller saw, into `calls.json`.

Last run with bentoml 1.4.40. To run it again, in an environment of its own:

    pip install bentoml==1.4.40 && python record.py
"""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent.resolve()


def call(client, route, orders):
    reply = client.post(route, json={"orders": orders}).raise_for_status()
    return {"request_id": reply.headers["X-BentoML-Request-ID"], "orders": orders, "scores": reply.json()}


def send_traffic(client):
    chance, calls, ids = random.Random(1), [], (f"order-{number}" for number in range(100))
    for at, size in enumerate([1, 4, 1, 6, 3, 1, 5, 1, 8]):
        if at == 5:
            client.post("/rotate").raise_for_status()
        orders = [
            {"id": next(ids), "amount": round(chance.expovariate(1 / 50), 2), "country": chance.choice(["DE", "BR"])}
            for _ in range(size)
        ]
        calls.append(call(client, "/one" if size == 1 else "/batch", orders))
    return calls


def main():
    import httpx

    shutil.rmtree(HERE / "monitoring", ignore_errors=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "bentoml", "serve", "service:Fraud", "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": home, "TZ": "Asia/Tokyo"}
        server = subprocess.Popen(command, cwd=HERE, env=environment)
        try:
            transport = httpx.HTTPTransport(retries=8)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=120) as client:
                calls = send_traffic(client)
        finally:
            server.terminate()
            server.wait()
    (HERE / "calls.json").write_text("[\n" + ",\n".join(map(json.dumps, calls)) + "\n]\n")


if __name__ == "__main__":
    main()
