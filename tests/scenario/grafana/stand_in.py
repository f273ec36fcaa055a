"""A fake Grafana server, with as much of the HTTP API as the product uses. It follows Grafana's documentation."""

import base64
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "glsa_hunter2"
PASSWORD = "hunter2/@é"
IN_A_URL = "admin:hunter2%2F%40%C3%A9"
ADMITTED = (f"Bearer {TOKEN}", f"Basic {base64.b64encode(f'admin:{PASSWORD}'.encode()).decode()}")
DENIED = 403, {"message": "You'll need additional permissions to perform this action"}
HANG, HANG_UP = "no answer until the test ends", "the work is done, and the answer is lost"


def source(name, kind="prometheus", default=False):
    return {"id": 1, "uid": f"uid-{name}", "name": name, "type": kind, "isDefault": default}


class StandIn:
    """The fake server. `faults` maps a pattern for "METHOD /route" to HANG, HANG_UP or (status, body[, headers])."""

    def __init__(self, sub_path="", tls=None):
        self.sources = [source("Loki", "loki", default=True), source("Prometheus")]
        self.folders, self.dashboards, self.annotations = [], {}, []
        self.faults, self.requests = {}, []
        self.admitted = ADMITTED
        self.sub_path = sub_path
        self.closing = threading.Event()
        self._ids = itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.grafana = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}{sub_path}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def writes(self):
        return [call for call in self.requests if not call.startswith("GET")]

    def answer(self, method, route, query, body):
        match method, *route.split("/")[1:]:
            case "GET", "api", "datasources":
                return 200, self.sources
            case "POST", "api", "datasources":
                if any(body["name"] == each["name"] or body["uid"] == each["uid"] for each in self.sources):
                    return 409, {"message": "data source with the same name already exists"}
                self.sources.append(body)
                return 200, {"message": "Datasource added"}
            case "PUT", "api", "datasources", "uid", uid:
                self.sources = [body if each["uid"] == unquote(uid) else each for each in self.sources]
                return 200, {"message": "Datasource updated"}
            case "GET", "api", "folders":
                limit, page = int(query.get("limit", [1000])[0]), int(query.get("page", [1])[0])
                return 200, [each for each in self.folders if "parentUid" not in each][(page - 1) * limit :][:limit]
            case "GET", "api", "folders", uid:
                return next(((200, each) for each in self.folders if each["uid"] == uid), DENIED)
            case "POST", "api", "folders":
                self.folders.append({"uid": body.get("uid", f"folder-{next(self._ids)}"), "title": body["title"]})
                return 200, self.folders[-1]
            case "GET", "api", "dashboards", "uid", uid:
                return (200, self.dashboards[uid]) if uid in self.dashboards else (404, {"message": "Not found"})
            case "POST", "api", "dashboards", "db":
                return self._save(body)
            case "GET", "api", "annotations":
                return 200, self._search(query)
            case "POST", "api", "annotations":
                self.annotations.append({"timeEnd": body["time"]} | body | {"id": next(self._ids)})
                return 200, {"message": "Annotation added", "id": self.annotations[-1]["id"]}
            case "PATCH", "api", "annotations", identity:
                (annotation,) = (each for each in self.annotations if each["id"] == int(identity))
                annotation |= body
                return 200, {"message": "Annotation patched"}
        return 404, {"message": "Not found"}

    def _save(self, body):
        uid = body["dashboard"]["uid"]
        folder = next((each for each in self.folders if each["uid"] == body["folderUid"]), None)
        before = self.dashboards.get(uid, {}).get("dashboard")
        if not folder:
            return 400, {"message": "folder not found"}
        if before and not body.get("overwrite"):
            return 412, {"message": "The dashboard has been changed by someone else", "status": "version-mismatch"}
        own = (
            {"id": before["id"], "version": before["version"] + 1} if before else {"id": next(self._ids), "version": 1}
        )
        meta = {"folderUid": folder["uid"], "folderTitle": folder["title"], "provisioned": False}
        self.dashboards[uid] = {"dashboard": body["dashboard"] | own, "meta": meta}
        return 200, {"uid": uid, "status": "success", **own}

    def _search(self, query):
        start, end = int(query["from"][0]), int(query["to"][0])
        found = [a for a in self.annotations if a["time"] <= end and a["timeEnd"] >= start]
        found = [a for a in found if {*query.get("tags", ())} <= {*a["tags"]}]
        return sorted(found, key=lambda a: (a["timeEnd"], a["time"]), reverse=True)[: int(query.get("limit", [100])[0])]


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        grafana, target = self.server.grafana, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        route = target.path.removeprefix(grafana.sub_path)
        call = f"{self.command} {route}"
        fault = next((fault for pattern, fault in grafana.faults.items() if re.match(pattern, call)), None)
        grafana.requests.append(call)
        if fault == HANG:
            grafana.closing.wait()
        elif isinstance(fault, tuple):
            self.reply(*fault)
        elif not target.path.startswith(grafana.sub_path):
            self.reply(404, "<html>Not Found</html>")
        elif self.headers["Authorization"] not in grafana.admitted:
            self.reply(401, {"message": "Invalid API key"})
        else:
            answer = grafana.answer(self.command, route, parse_qs(target.query), body)
            if fault != HANG_UP:
                self.reply(*answer)

    do_GET = do_POST = do_PUT = do_PATCH = respond

    def reply(self, status, body, headers=()):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(content)))
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
