"""Installing the packaged dashboards, so that doing it again changes nothing."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from importlib.resources import files

from monitor.alerting.receivers.grafana_api import DataSource, Folder, Grafana, GrafanaError, Installed, Json
from monitor.core.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_FOLDER = "Model monitor"
GRAFANAS_OWN_KEYS = ("id", "version")


def packaged_dashboards() -> list[Json]:
    """In a checkout the folder is a link to `dashboards/json`; a wheel has the files themselves."""
    folder = files("monitor.export") / "dashboards"
    found = sorted(folder.iterdir(), key=lambda file: file.name) if folder.is_dir() else []
    dashboards = [json.loads(file.read_bytes()) for file in found if file.name.endswith(".json")]
    if not dashboards:
        raise UserError(f"{folder} has no dashboards. Install again from a full checkout, with its symbolic links.")
    return dashboards


class DashboardInstaller:
    """Reads all that it needs first, so that a wrong choice changes nothing. Raises UserError.

    With no `data_source` or `folder`, those of an earlier push stay.
    """

    def __init__(self, grafana: Grafana, address: str, data_source: str | None, folder: str | None) -> None:
        self._grafana = grafana
        self._address = address
        self._dashboards = packaged_dashboards()
        with self._trying("list the data sources"):
            sources = self._prometheus_sources(needed=data_source is not None)
        with self._trying("read the dashboards"):
            self._installed = {each["uid"]: grafana.dashboard(each["uid"]) for each in self._dashboards}
        earlier = [each for each in self._installed.values() if each]
        if any(each.meta.provisioned for each in earlier):
            raise UserError(
                f"Grafana at {address} loads these dashboards from files, and lets nothing else replace them. "
                "Update those files, or remove them from its provisioning."
            )
        self.data_source = _choose(sources, data_source, earlier)
        with self._trying("find or make the folder"):
            if earlier and folder is None:
                self.folder = Folder(earlier[0].meta.folder_uid, earlier[0].meta.folder_title)
            else:
                self.folder = self._find_or_add(folder or DEFAULT_FOLDER)

    def install(self, message: str) -> Iterator[tuple[str, Json]]:
        """Yields each dashboard once it is there, after a word for what was done."""
        for dashboard in self._dashboards:
            wanted, present = _reading(dashboard, self.data_source), self._installed[dashboard["uid"]]
            if present and present.meta.folder_uid == self.folder.uid and _own(present.dashboard) == _own(wanted):
                yield "unchanged", dashboard
                continue
            with self._trying(f'save "{dashboard["title"]}"'):
                self._grafana.save_dashboard(wanted, self.folder, message)
            yield "updated" if present else "created", dashboard

    def _prometheus_sources(self, needed: bool) -> list[DataSource]:
        try:
            sources = [each for each in self._grafana.data_sources() if each.type == "prometheus"]
        except GrafanaError as error:
            # Older Grafanas show the list to administrators only.
            if needed or error.status != 403:
                raise
            log.warning("This account may not list data sources. Choose one at the top of each dashboard")
            return []
        if not (sources or needed):
            log.warning("Grafana has no Prometheus data source. The dashboards are empty until you add one")
        return sources

    def _find_or_add(self, name: str) -> Folder:
        found = next((each for each in self._grafana.top_folders() if name in (each.title, each.uid)), None)
        if not found and re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            found = self._grafana.folder(name)
        return found or self._grafana.add_folder(name)

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except GrafanaError as cause:
            raise UserError(f"Cannot {what} at {self._address}: {cause}.") from None


def _choose(sources: Sequence[DataSource], name: str | None, earlier: Sequence[Installed]) -> DataSource | None:
    names = ", ".join(each.name for each in sources) or "none"
    if name is not None:
        if not (named := [each for each in sources if name in (each.name, each.uid)]):
            raise UserError(f"--datasource: Grafana has no Prometheus data source {name!r}; it has {names}.")
        return named[0]
    used = [(variable.get("current") or {}).get("value") for each in earlier for variable in _selectors(each.dashboard)]
    likely = [each for each in sources if each.uid in used] or [each for each in sources if each.is_default] or sources
    if len(likely) > 1:
        raise UserError(f"Say with --datasource which Prometheus scrapes the daemon; Grafana has {names}.")
    return likely[0] if likely else None


def _selectors(dashboard: Json) -> list[Json]:
    return [each for each in dashboard.get("templating", {}).get("list", []) if each.get("name") == "datasource"]


def _reading(dashboard: Json, source: DataSource | None) -> Json:
    dashboard = deepcopy(dashboard)
    if source:
        for variable in _selectors(dashboard):
            variable["current"] = {"text": source.name, "value": source.uid}
    return dashboard


def _own(dashboard: Json) -> Json:
    return {key: value for key, value in dashboard.items() if key not in GRAFANAS_OWN_KEYS}
