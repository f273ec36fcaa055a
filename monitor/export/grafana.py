"""Installs the packaged dashboards in a Grafana, for the command `grafana push`. A second push changes nothing.

The dashboards read two data sources: the Prometheus that scrapes the daemon, and the daemon's own history.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from importlib.resources import files

from msgspec.structs import replace

from monitor.alerting.receivers.grafana_api import DataSource, Folder, Grafana, GrafanaError, Installed, Json
from monitor.core.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_FOLDER = "Model monitor"
HISTORY_NAME, HISTORY_UID = "Model monitor history", "model-monitor-history"
"""The dashboards take any data source whose name starts with HISTORY_NAME for a daemon's history."""
SERVER_SET_KEYS = ("id", "version")
"""Grafana sets these keys when it saves a dashboard, so a comparison ignores them."""


def packaged_dashboards() -> list[Json]:
    """Reads the dashboards. In a checkout their folder is a link to `dashboards/json`; a wheel has the files."""
    folder = files("monitor.export") / "dashboards"
    paths = sorted(folder.iterdir(), key=lambda file: file.name) if folder.is_dir() else []
    dashboards = [json.loads(file.read_bytes()) for file in paths if file.name.endswith(".json")]
    if not dashboards:
        raise UserError(f"{folder} has no dashboards. Install again from a full checkout, with its symbolic links.")
    return dashboards


class DashboardInstaller:
    """Installs the dashboards in two phases, either of which may raise UserError.

    The constructor reads Grafana's state and chooses the data source and the folder, so that a wrong choice changes no
    dashboard. `install_history` and `install` then save. If `data_source` or `folder` is None, an earlier push's choice
    is kept.
    """

    def __init__(self, grafana: Grafana, address: str, data_source: str | None, folder: str | None) -> None:
        self._grafana = grafana
        self._address = address
        self._dashboards = packaged_dashboards()
        with self._user_errors("list the data sources"):
            sources = self._prometheus_sources(needed=data_source is not None)
        uids = [dashboard["uid"] for dashboard in self._dashboards]
        with self._user_errors("read the dashboards"):
            self._installed = {uid: grafana.dashboard(uid) for uid in uids}
        earlier = [installed for installed in self._installed.values() if installed]
        if any(installed.meta.provisioned for installed in earlier):
            raise UserError(
                f"Grafana at {address} loads these dashboards from files, so its API cannot replace them. "
                "Update those files, or remove them from its provisioning."
            )
        histories = [source for source in sources if source.name.startswith(HISTORY_NAME)]
        scrapers = [source for source in sources if source not in histories]
        self.data_source = _choose_data_source(scrapers, data_source, earlier)
        used = [source for source in histories if source.uid in _chosen_uids(earlier, "history")]
        self.history = next(iter(used or sorted(histories, key=lambda source: source.name)), None)
        with self._user_errors("find or make the folder"):
            if earlier and folder is None:
                self.folder = Folder(earlier[0].meta.folder_uid, earlier[0].meta.folder_title)
            else:
                self.folder = self._find_or_add_folder(folder or DEFAULT_FOLDER)

    def install_history(self, daemon_url: str, token: str | None) -> str:
        """Points the history's data source at the daemon, and returns "created", "updated" or "unchanged".

        A token that Grafana already has stays in use only while the address stays the same.
        """
        present, url = self.history, f"{daemon_url.rstrip('/')}/prometheus"
        if present and present.url == url and not token:
            return "unchanged"
        if present and present.read_only:
            raise UserError(
                f'Grafana at {self._address} loads the data source "{present.name}" from a file. '
                "Change it there, and leave out --daemon-url."
            )
        source = present or DataSource(HISTORY_UID, HISTORY_NAME, "prometheus", json_data={"manageAlerts": False})
        self.history = replace(source, url=url, basic_auth=bool(token))
        with self._user_errors(f'save the data source "{source.name}"'):
            self._grafana.save_data_source(self.history, token, is_new=not present)
        return "updated" if present else "created"

    def install(self, message: str) -> Iterator[tuple[str, Json]]:
        """Saves the dashboards that differ, and yields every dashboard with "created", "updated" or "unchanged"."""
        sources = {"datasource": self.data_source, "history": self.history}
        for dashboard in self._dashboards:
            wanted, present = _with_data_sources(dashboard, sources), self._installed[dashboard["uid"]]
            if present and present.meta.folder_uid == self.folder.uid and _is_same(present.dashboard, wanted):
                yield "unchanged", dashboard
                continue
            with self._user_errors(f'save "{dashboard["title"]}"'):
                self._grafana.save_dashboard(wanted, self.folder, message)
            yield "updated" if present else "created", dashboard

    def _prometheus_sources(self, needed: bool) -> list[DataSource]:
        try:
            sources = [source for source in self._grafana.data_sources() if source.type == "prometheus"]
        except GrafanaError as error:
            # Older Grafanas show the list to administrators only.
            if needed or error.status != 403:
                raise
            log.warning("This account may not list data sources. Choose one at the top of each dashboard")
            return []
        if not (sources or needed):
            log.warning("Grafana has no Prometheus data source. The dashboards are empty until you add one")
        return sources

    def _find_or_add_folder(self, name: str) -> Folder:
        """Finds a top-level folder by its title, or any folder by its uid. Creates one if there is none."""
        existing = next((folder for folder in self._grafana.top_folders() if name in (folder.title, folder.uid)), None)
        if not existing and re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            existing = self._grafana.folder(name)
        return existing or self._grafana.add_folder(name)

    @contextmanager
    def _user_errors(self, action: str) -> Iterator[None]:
        """Turns an error of Grafana's into a UserError that names the action."""
        try:
            yield
        except GrafanaError as cause:
            raise UserError(f"Cannot {action} at {self._address}: {cause}.") from None


def _choose_data_source(
    sources: Sequence[DataSource], name: str | None, earlier: Sequence[Installed]
) -> DataSource | None:
    """Chooses the data source called `name`.

    Without a name, it tries in order the source of an earlier push, Grafana's default source, and the only source.
    """
    names = ", ".join(source.name for source in sources) or "none"
    if name is not None:
        if not (named := [source for source in sources if name in (source.name, source.uid)]):
            raise UserError(f"--datasource: Grafana has no Prometheus data source {name!r}; it has {names}.")
        return named[0]
    used = _chosen_uids(earlier, "datasource")
    defaults = [source for source in sources if source.is_default]
    candidates = [source for source in sources if source.uid in used] or defaults or sources
    if len(candidates) > 1:
        raise UserError(f"Use --datasource to choose the Prometheus that scrapes the daemon; Grafana has {names}.")
    return candidates[0] if candidates else None


def _chosen_uids(earlier: Sequence[Installed], name: str) -> list[object]:
    """Returns the data sources that the installed dashboards have in the variable `name`."""
    variables = [variable for installed in earlier for variable in _variables(installed.dashboard, name)]
    return [(variable.get("current") or {}).get("value") for variable in variables]


def _variables(dashboard: Json, name: str) -> list[Json]:
    variables = dashboard.get("templating", {}).get("list", [])
    return [variable for variable in variables if variable.get("name") == name]


def _with_data_sources(dashboard: Json, sources: dict[str, DataSource | None]) -> Json:
    """Returns a copy in which each variable that `sources` names has that data source, unless it is None."""
    dashboard = deepcopy(dashboard)
    for name, source in sources.items():
        if source:
            for variable in _variables(dashboard, name):
                variable["current"] = {"text": source.name, "value": source.uid}
    return dashboard


def _is_same(a: Json, b: Json) -> bool:
    ignored = dict.fromkeys(SERVER_SET_KEYS)
    return a | ignored == b | ignored
