"""Calls Grafana's HTTP API, for the notifier that writes annotations and for the command that installs dashboards.

This is the only module that uses the grafana-api library. It turns every error of that library into a `GrafanaError`,
whose message is safe to show.
"""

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

FOLDER_PAGE_SIZE = 1000
MAX_ANNOTATIONS = 50_000
"""The limit passed to the search for annotations, which has no paging and by default stops at 100."""
MAX_QUOTE_LENGTH = 300
"""How many characters of Grafana's own error message are passed on."""

_CHECK_THE_URL = "Check the URL: it should be Grafana's root, with its sub-path if it has one"
_NEEDS_ADMIN = "The account needs the Admin role for that"
_ADVICE = {
    401: "Check the token, or the user and password",
    403: "The account needs the Editor role",
    404: _CHECK_THE_URL,
    **dict.fromkeys((502, 503, 504), "Grafana may be down behind its proxy"),
}


class GrafanaError(Exception):
    """A call to Grafana failed. The message gives the cause and what to do, and holds no secret.

    `status` is the HTTP status if Grafana answered with 400 or above, and otherwise None.
    """

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class DataSource(msgspec.Struct, rename="camel"):
    uid: str
    name: str
    type: str
    is_default: bool = False
    url: str = ""
    basic_auth: bool = False
    json_data: Json | None = None
    read_only: bool = False  # Grafana provisions it from a file


class Folder(msgspec.Struct):
    uid: str
    title: str


class DashboardMeta(msgspec.Struct, rename="camel"):
    folder_uid: str = ""
    folder_title: str = ""
    provisioned: bool = False


class Installed(msgspec.Struct):
    """A dashboard as Grafana has it: its JSON model, and where it is kept."""

    dashboard: Json
    meta: DashboardMeta


class StoredAnnotation(msgspec.Struct):
    id: int
    time: int = 0
    text: str = ""


class _SavedDashboard(msgspec.Struct):
    uid: str


class Grafana:
    """A client for one Grafana. Every call may raise GrafanaError. Times are in milliseconds since the epoch."""

    def __init__(self, settings: GrafanaSettings, timeout: float) -> None:
        token = settings.token.get_secret_value() if settings.token else ""
        parts = urlsplit(settings.address)
        self._secret = settings.login[1] if settings.login else token
        self._ca_file = settings.ca_file
        self._timeout = timeout
        self._client = GrafanaFace(
            # The login is passed as UTF-8 bytes, because requests would encode text as Latin-1.
            tuple(part.encode() for part in settings.login) if settings.login else token,
            host=parts.netloc,
            url_path_prefix=f"{parts.path}/".lstrip("/"),
            protocol=parts.scheme,
            verify=str(settings.ca_file) if settings.ca_file else True,
            timeout=timeout,
        )
        self._api = self._client.api
        if not (token or settings.login):
            self._api.auth = None
        self._api.s.hooks["response"].append(self._require_success)

    def close(self) -> None:
        self._api.s.close()

    def data_sources(self) -> list[DataSource]:
        with self._redact_errors():
            return msgspec.convert(self._client.datasource.list_datasources(), list[DataSource])

    def save_data_source(self, source: DataSource, password: str | None, is_new: bool) -> None:
        """Create or replace a data source that Grafana's server calls. `password` is for Basic auth."""
        body = msgspec.to_builtins(source) | {"access": "proxy"}
        if password:
            body |= {"basicAuthUser": "grafana", "secureJsonData": {"basicAuthPassword": password}}
        with self._redact_errors():
            if is_new:
                self._api.POST("/datasources", json=body)
            else:
                self._api.PUT(f"/datasources/uid/{quote(source.uid, safe='')}", json=body)

    def top_folders(self) -> Iterator[Folder]:
        for page in itertools.count(1):
            with self._redact_errors():
                folders = msgspec.convert(self._api.GET(f"/folders?limit={FOLDER_PAGE_SIZE}&page={page}"), list[Folder])
            yield from folders
            if len(folders) < FOLDER_PAGE_SIZE:
                return

    def folder(self, uid: str) -> Folder | None:
        """Return the folder with this uid, or None if there is none."""
        # An account that may see only some folders gets 403 for one that does not exist.
        with self._redact_errors(absent=(403, 404)):
            return msgspec.convert(self._client.folder.get_folder(quote(uid, safe="")), Folder)
        return None

    def add_folder(self, title: str) -> Folder:
        with self._redact_errors():
            return msgspec.convert(self._client.folder.create_folder(title), Folder)

    def dashboard(self, uid: str) -> Installed | None:
        """Return the dashboard with this uid, or None if there is none."""
        with self._redact_errors(absent=(404,)):
            return msgspec.convert(self._client.dashboard.get_dashboard(uid), Installed)
        return None

    def save_dashboard(self, dashboard: Json, folder: Folder, message: str) -> None:
        """Create the dashboard, or overwrite the one with its uid. `message` goes into its version history."""
        body = {"dashboard": dashboard | {"id": None}, "folderUid": folder.uid, "overwrite": True, "message": message}
        with self._redact_errors():
            msgspec.convert(self._client.dashboard.update_dashboard(body), _SavedDashboard)

    def annotations_at(self, time: int, tags: Sequence[str]) -> list[StoredAnnotation]:
        """Return the annotations that start exactly at `time` and have all these tags."""
        # The library's own search does not escape the tags.
        query = urlencode({"from": time, "to": time, "tags": tags, "limit": MAX_ANNOTATIONS}, doseq=True)
        with self._redact_errors():
            overlapping = msgspec.convert(self._api.GET(f"/annotations?{query}"), list[StoredAnnotation])
        return [annotation for annotation in overlapping if annotation.time == time]

    def add_annotation(self, time: int, end: int, tags: Sequence[str], text: str) -> int:
        """Add an annotation to the organisation, not to one dashboard, and return its id."""
        with self._redact_errors():
            response = self._api.POST("/annotations", json={"time": time, "timeEnd": end, "tags": tags, "text": text})
            return msgspec.convert(response, StoredAnnotation).id

    def end_annotation(self, annotation_id: int, end: int, text: str) -> None:
        # The library's own patch would empty the tags.
        with self._redact_errors():
            self._api.PATCH(f"/annotations/{annotation_id}", json={"timeEnd": end, "text": text})

    def _require_success(self, response: requests.Response, **_: object) -> None:
        """Raise GrafanaError for any status from 300 up.

        This hook runs before the library reads the response. The library fails on an HTML body, and would follow the
        redirect of a POST with a GET.
        """
        status = response.status_code
        if status >= 400:
            saves_data_source = response.request.method != "GET" and "/api/datasources" in response.url
            advice = _NEEDS_ADMIN if status == 403 and saves_data_source else _ADVICE.get(status)
            parts = f"it answered {status}{self._quote_message(response)}", advice
            raise GrafanaError(". ".join(filter(None, parts)), status)
        if status >= 300:
            raise GrafanaError(f"it answered {status}, a redirect, as to https or a login page. {_CHECK_THE_URL}")

    def _quote_message(self, response: requests.Response) -> str:
        """Return Grafana's own error message in brackets, with the secret masked.

        Return "" for any other body, such as a proxy's error page, because that page may quote the request.
        """
        try:
            message = str(response.json()["message"])
        except (ValueError, LookupError, TypeError):
            return ""
        message = message.replace(self._secret, "***") if self._secret else message
        return f" ({''.join(c if c.isprintable() else ' ' for c in message[:MAX_QUOTE_LENGTH])})"

    @contextmanager
    def _redact_errors(self, absent: tuple[int, ...] = ()) -> Iterator[None]:
        """Turn any error into a GrafanaError, and suppress the errors whose status is in `absent`.

        The text of a library's error may quote a header, so only the kind of error is passed on.
        """
        try:
            yield
        except GrafanaError as error:
            if error.status not in absent:
                raise
        except Exception as error:
            raise GrafanaError(self._explain(error)) from None

    def _explain(self, error: BaseException) -> str:
        """Explain a library's error by the types of the exceptions that led to it."""
        chain = [error]
        while earlier := chain[-1].__context__:
            chain.append(earlier)

        def find_in_chain(kind: type[T]) -> T | None:
            return next((link for link in chain if isinstance(link, kind)), None)

        if find_in_chain(requests.Timeout) or find_in_chain(TimeoutError):
            return f"it did not answer within {self._timeout:g}s"
        if find_in_chain(requests.JSONDecodeError) or find_in_chain(msgspec.ValidationError):
            return f"what answered is not Grafana's API. {_CHECK_THE_URL}"
        if refusal := find_in_chain(ssl.SSLCertVerificationError):
            reason = refusal.verify_message.rstrip(".")
            return f"its certificate is not trusted ({reason}). For a private CA, give --ca-file or `ca_file`"
        if self._ca_file and not _holds_certificates(str(self._ca_file)):
            return f"{self._ca_file} cannot be read as certificates in PEM"
        if find_in_chain(ssl.SSLError):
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
