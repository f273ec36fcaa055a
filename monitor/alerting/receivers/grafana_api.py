"""Grafana's HTTP API. This is the only user of grafana-api, and none of that library's errors gets past it."""

import itertools
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec
import requests
from grafana_api.grafana_face import GrafanaFace

from monitor.config.receivers import GrafanaSettings

T = TypeVar("T")
Json = dict[str, Any]

FOLDERS_IN_A_PAGE = 1000
MAX_ANNOTATIONS = 50_000
"""The search has no pages, and by default stops at 100."""
LONGEST_QUOTE = 300

_CHECK_THE_URL = "Check the URL: it should be Grafana's root, with its sub-path if it has one"
_ADVICE = {
    401: "Check the token, or the user and password",
    403: "The account needs the Editor role",
    404: _CHECK_THE_URL,
    **dict.fromkeys((502, 503, 504), "Grafana may be down behind its proxy"),
}


class GrafanaError(Exception):
    """The message gives the cause and what to do, and holds no secret."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class DataSource(msgspec.Struct, rename="camel"):
    uid: str
    name: str
    type: str
    is_default: bool = False


class Folder(msgspec.Struct):
    uid: str
    title: str


class Placement(msgspec.Struct, rename="camel"):
    folder_uid: str = ""
    folder_title: str = ""
    provisioned: bool = False


class Installed(msgspec.Struct):
    dashboard: Json
    meta: Placement


class Written(msgspec.Struct):
    id: int
    time: int = 0
    text: str = ""


class _Saved(msgspec.Struct):
    uid: str


class Grafana:
    """Each method raises GrafanaError. Times are Grafana's: epoch milliseconds."""

    def __init__(self, settings: GrafanaSettings, timeout: float) -> None:
        token = settings.token.get_secret_value() if settings.token else ""
        parts = urlsplit(settings.address)
        self._secret = settings.login[1] if settings.login else token
        self._ca_file = settings.ca_file
        self._timeout = timeout
        self._face = GrafanaFace(
            # As text, requests would encode a password in Latin-1.
            tuple(each.encode() for each in settings.login) if settings.login else token,
            host=parts.netloc,
            url_path_prefix=f"{parts.path}/".lstrip("/"),
            protocol=parts.scheme,
            verify=str(settings.ca_file) if settings.ca_file else True,
            timeout=timeout,
        )
        self._api = self._face.api
        if not (token or settings.login):
            self._api.auth = None
        self._api.s.hooks["response"].append(self._require_success)

    def close(self) -> None:
        self._api.s.close()

    def data_sources(self) -> list[DataSource]:
        with self._plainly():
            return msgspec.convert(self._face.datasource.list_datasources(), list[DataSource])

    def top_folders(self) -> Iterator[Folder]:
        for page in itertools.count(1):
            with self._plainly():
                found = msgspec.convert(self._api.GET(f"/folders?limit={FOLDERS_IN_A_PAGE}&page={page}"), list[Folder])
            yield from found
            if len(found) < FOLDERS_IN_A_PAGE:
                return

    def folder(self, uid: str) -> Folder | None:
        # An account that may see only some folders gets 403 for one that does not exist.
        with self._plainly(absent=(403, 404)):
            return msgspec.convert(self._face.folder.get_folder(quote(uid, safe="")), Folder)
        return None

    def add_folder(self, title: str) -> Folder:
        with self._plainly():
            return msgspec.convert(self._face.folder.create_folder(title), Folder)

    def dashboard(self, uid: str) -> Installed | None:
        with self._plainly(absent=(404,)):
            return msgspec.convert(self._face.dashboard.get_dashboard(uid), Installed)
        return None

    def save_dashboard(self, dashboard: Json, folder: Folder, message: str) -> None:
        body = {"dashboard": dashboard | {"id": None}, "folderUid": folder.uid, "overwrite": True, "message": message}
        with self._plainly():
            msgspec.convert(self._face.dashboard.update_dashboard(body), _Saved)

    def annotations_at(self, time: int, tags: Sequence[str]) -> list[Written]:
        """Those that start then."""
        # The library's own search does not escape the tags.
        query = urlencode({"from": time, "to": time, "tags": tags, "limit": MAX_ANNOTATIONS}, doseq=True)
        with self._plainly():
            overlapping = msgspec.convert(self._api.GET(f"/annotations?{query}"), list[Written])
        return [each for each in overlapping if each.time == time]

    def add_annotation(self, time: int, end: int, tags: Sequence[str], text: str) -> int:
        """With no dashboard, it is the organisation's. Returns its id."""
        with self._plainly():
            reply = self._api.POST("/annotations", json={"time": time, "timeEnd": end, "tags": tags, "text": text})
            return msgspec.convert(reply, Written).id

    def end_annotation(self, identity: int, end: int, text: str) -> None:
        # The library's own patch would empty the tags.
        with self._plainly():
            self._api.PATCH(f"/annotations/{identity}", json={"timeEnd": end, "text": text})

    def _require_success(self, reply: requests.Response, **_: object) -> None:
        """Runs before the library reads a reply: it trips over HTML, and follows a redirect of a POST with a GET."""
        status = reply.status_code
        if status >= 400:
            parts = f"it answered {status}{self._quote(reply)}", _ADVICE.get(status)
            raise GrafanaError(". ".join(filter(None, parts)), status)
        if status >= 300:
            raise GrafanaError(f"it answered {status}, a redirect, as to https or a login page. {_CHECK_THE_URL}")

    def _quote(self, reply: requests.Response) -> str:
        """Grafana's own words. A proxy's page is left out, since it may show the request."""
        try:
            words = str(reply.json()["message"])
        except (ValueError, LookupError, TypeError):
            return ""
        words = words.replace(self._secret, "***") if self._secret else words
        return f" ({''.join(c if c.isprintable() else ' ' for c in words[:LONGEST_QUOTE])})"

    @contextmanager
    def _plainly(self, absent: tuple[int, ...] = ()) -> Iterator[None]:
        """The text of a library's error may quote a header, so only its kind is passed on."""
        try:
            yield
        except GrafanaError as error:
            if error.status not in absent:
                raise
        except Exception as error:
            raise GrafanaError(self._cause(error)) from None

    def _cause(self, error: BaseException) -> str:
        chain = [error]
        while earlier := chain[-1].__context__:
            chain.append(earlier)

        def among(kind: type[T]) -> T | None:
            return next((each for each in chain if isinstance(each, kind)), None)

        if among(requests.Timeout) or among(TimeoutError):
            return f"it did not answer within {self._timeout:g}s"
        if among(requests.JSONDecodeError) or among(msgspec.ValidationError):
            return f"what answered is not Grafana's API. {_CHECK_THE_URL}"
        if refusal := among(ssl.SSLCertVerificationError):
            reason = refusal.verify_message.rstrip(".")
            return f"its certificate is not trusted ({reason}). For a private CA, give --ca-file or `ca_file`"
        if self._ca_file and not _holds_certificates(str(self._ca_file)):
            return f"{self._ca_file} cannot be read as certificates in PEM"
        if among(ssl.SSLError):
            return "the TLS handshake failed. Check that it serves https on that port"
        if isinstance(error, requests.ConnectionError):
            return f"the connection failed ({getattr(chain[-1], 'strerror', None) or type(chain[-1]).__name__})"
        return f"the request failed ({type(error).__name__})"


def _holds_certificates(path: str) -> bool:
    try:
        ssl.create_default_context(cafile=path)
    except OSError:
        return False
    return True
