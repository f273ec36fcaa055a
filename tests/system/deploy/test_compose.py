"""`docker-compose.yml`, as Compose reads it. No container is started."""

import json
import os
import re
import tomllib
from pathlib import Path
from string import Template

import pytest
import yaml
from sqlalchemy import make_url

from monitor.config.load import load
from monitor.export.grafana import HISTORY_NAME, HISTORY_UID
from tests.services.packages import ROOT
from tests.system.deploy.tools import check

VARIABLES = ("SIMULATORS", "WORKERS", "POSTGRES_PASSWORD", "COMPOSE_PROFILES")
CLUSTER = ("--file", "deploy/compose-cluster.yml")


def resolve(docker_compose, *flags, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = (docker_compose, "--env-file", os.devnull, "--file", "docker-compose.yml", *flags)
    return json.loads(check(*command, "config", "--format", "json", env=inherited | variables))["services"]


@pytest.fixture(scope="module", params=[(), CLUSTER], ids=["single", "cluster"])
def services(docker_compose, request):
    return resolve(docker_compose, *request.param)


def mounted(service, path):
    """The file or folder of the repository that a container sees at `path`."""
    (mount,) = (m for m in service["volumes"] if m["type"] == "bind" and Path(path).is_relative_to(m["target"]))
    return Path(mount["source"]) / Path(path).relative_to(mount["target"])


def scraped_at(services, name):
    """What the containers of that service must listen on."""
    prometheus = yaml.safe_load(mounted(services["prometheus"], "/etc/prometheus/prometheus.yml").read_text())
    (found,) = (each for each in prometheus["scrape_configs"][0]["dns_sd_configs"] if name in each["names"])
    return f"0.0.0.0:{found['port']}"


def test_compose_accepts_the_file(docker_compose):
    check(docker_compose, "config", "-q")


def test_every_bind_mount_and_dockerfile_exists(services):
    paths = [Path(m["source"]) for s in services.values() for m in s.get("volumes", []) if m["type"] == "bind"]
    paths += [Path(s["build"]["context"], s["build"]["dockerfile"]) for s in services.values() if "build" in s]
    assert paths
    assert [path for path in paths if not path.exists()] == []


def test_ports_are_published_on_loopback_only(services):
    assert {port.get("host_ip") for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_images_are_pinned_to_a_release(services):
    images = [service["image"] for service in services.values() if "build" not in service]
    assert [image for image in images if not re.search(r":v?\d+\.\d+\.\d+$|^postgres:\d+\.\d+$", image)] == []


def test_each_server_has_a_health_check_and_keeps_its_data(services):
    assert "HEALTHCHECK" in (ROOT / "deploy/Dockerfile").read_text()
    for name, service in services.items():
        if "ports" in service:
            assert "test" in service["healthcheck"] if "image" in service else "healthcheck" not in service, name
            assert "volume" in [mount["type"] for mount in service["volumes"]], name


def test_grafana_has_no_account_to_guess_and_visitors_only_look(services):
    environment = services["grafana"]["environment"]
    assert environment["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert environment["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"


def test_grafana_serves_only_its_own_host_name(services):
    environment = services["grafana"]["environment"]
    assert (environment["GF_SERVER_DOMAIN"], environment["GF_SERVER_ENFORCE_DOMAIN"]) == ("127.0.0.1", "true")


def test_the_simulator_runs_unless_turned_off(docker_compose, services):
    assert services["simulator"]["deploy"]["replicas"] == 1
    assert resolve(docker_compose, SIMULATORS="0")["simulator"]["deploy"]["replicas"] == 0


def test_the_daemon_finds_kafka_keeps_its_state_and_is_scraped(docker_compose):
    services = resolve(docker_compose)
    assert not {"worker", "postgres"} & services.keys()
    daemon = yaml.safe_load(mounted(services["monitor"], "/etc/model-monitor/monitor.yml").read_text())
    advertised = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"].split(",")

    assert f"NETWORK://{daemon['kafka']['bootstrap_servers']}" in advertised
    assert daemon["kafka"]["bootstrap_servers"] in services["simulator"]["command"]
    assert daemon["state"] in [m["target"] for m in services["monitor"]["volumes"] if m["type"] == "volume"]
    assert daemon["listen"] == scraped_at(services, "monitor")


@pytest.mark.parametrize(("flags", "profiles"), [((), "debug"), ((), "tools,cluster"), (("--profile", "debug"), "")])
def test_a_profile_of_another_project_changes_nothing(docker_compose, flags, profiles):
    assert resolve(docker_compose, *flags, COMPOSE_PROFILES=profiles) == resolve(docker_compose)


def test_the_workers_replace_the_daemon_find_their_database_and_are_scraped(docker_compose):
    services = resolve(docker_compose, *CLUSTER, POSTGRES_PASSWORD="mine")
    worker, server = services["worker"], services["postgres"]["environment"]
    settings, single = load(mounted(worker, "/etc/model-monitor/monitor.yml")), load(ROOT / "deploy/monitor.yml")
    assert services["monitor"]["deploy"]["replicas"] == 0
    for key in ("build", "read_only", "tmpfs", "cap_drop", "security_opt"):
        assert worker[key] == services["monitor"][key]
    assert worker["deploy"]["replicas"] == 3 <= settings.cluster.shards
    assert settings.model_copy(update={"state": single.state, "cluster": None, "url": single.url}) == single
    assert str(settings.listen) == scraped_at(services, "worker")

    url = make_url(settings.state.get_secret_value())
    assert (url.host, url.username, url.database, url.password) == ("postgres", *[server["POSTGRES_USER"]] * 2, None)
    assert worker["environment"]["PGPASSWORD"] == server["POSTGRES_PASSWORD"] == "mine"
    assert resolve(docker_compose, *CLUSTER)["postgres"]["environment"]["POSTGRES_PASSWORD"] == ""
    (scratch,) = (m for m in worker["volumes"] if m["target"] == worker["environment"]["TMPDIR"])
    assert (scratch["type"], scratch.get("source")) == ("volume", None)


def test_the_image_has_every_extra_that_is_for_users():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys() - {"dev"}
    assert f"'.[{','.join(sorted(extras))}]'" in (ROOT / "deploy/Dockerfile").read_text()


def test_grafana_is_pointed_at_the_dashboards(services):
    grafana = services["grafana"]
    provisioning = yaml.safe_load((ROOT / "deploy/grafana/dashboards/model-monitor.yml").read_text())
    assert mounted(grafana, provisioning["providers"][0]["options"]["path"]) == ROOT / "dashboards" / "json"
    assert mounted(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()


def test_grafana_reaches_the_history_of_the_daemon_that_runs(services):
    grafana = services["grafana"]
    text = mounted(grafana, "/etc/grafana/provisioning/datasources/history.yml").read_text()
    (source,) = yaml.safe_load(Template(text).substitute(grafana["environment"]))["datasources"]
    name = "worker" if "worker" in services else "monitor"
    assert source["url"] == f"http://{scraped_at(services, name).replace('0.0.0.0', name)}/prometheus"
    assert (source["name"], source["uid"]) == (HISTORY_NAME, HISTORY_UID)
