"""The manifests, as kustomize builds them. No cluster is started."""

import re
from functools import partial
from string import Template
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from monitor.config.load import load
from monitor.core.version import VERSION
from monitor.export.grafana import HISTORY_NAME, HISTORY_UID
from tests.services.packages import ROOT
from tests.system.deploy.tools import check


@pytest.fixture(scope="module")
def built(kustomize):
    return {each["kind"]: each for each in yaml.safe_load_all(check(kustomize, "build", "deploy/kubernetes"))}


@pytest.fixture(scope="module")
def pod(built):
    return built["Deployment"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("release", ["1.28", "1.37"])
def test_each_fits_the_schema_of_kubernetes(built, release):
    assert built.keys() == {"ConfigMap", "Deployment", "PersistentVolumeClaim", "Service"}
    for manifest in built.values():
        kubernetes_validate.validate(manifest, release, strict=True)


def test_there_is_never_a_second_daemon(built):
    assert (built["Deployment"]["spec"]["replicas"], built["Deployment"]["spec"]["strategy"]["type"]) == (1, "Recreate")


def test_it_runs_this_release_as_the_images_user(pod):
    (user,) = re.findall(r"^USER (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    assert user == "{runAsUser}:{fsGroup}".format(**pod["securityContext"])
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["containers"][0]["image"].endswith(f":{VERSION}")


def test_the_daemon_finds_its_files_and_answers_the_service_and_probes(built, pod, start_daemon, tmp_path, monkeypatch):
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    folder, _, file = container["args"][-1].rpartition("/")
    assert mounted[folder]["configMap"]["name"] == built["ConfigMap"]["metadata"]["name"]
    text = built["ConfigMap"]["data"][file]
    (tmp_path / file).write_text(text)
    monkeypatch.setenv("MONITOR_TOKEN", "from-the-secret")
    settings = load(tmp_path / file)
    claim = built["PersistentVolumeClaim"]["metadata"]["name"]
    assert mounted[str(settings.state)]["persistentVolumeClaim"]["claimName"] == claim

    service, ports = built["Service"]["spec"], {port["name"]: port["containerPort"] for port in container["ports"]}
    assert service["selector"].items() <= built["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    assert settings.listen == ("0.0.0.0", ports[service["ports"][0]["targetPort"]])

    daemon = start_daemon({key: value for key, value in yaml.safe_load(text).items() if key not in ("listen", "state")})
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        request = container[probe]["httpGet"]
        assert (ports[request["port"]], daemon.get(request["path"]).status_code) == (settings.listen.port, 200)
    assert daemon.post("/v1/predictions", []).status_code == 401


def test_grafanas_data_source_reads_the_service_with_the_token(built, kustomize, start_daemon):
    manifest = yaml.safe_load(check(kustomize, "build", "deploy/kubernetes-grafana"))
    kubernetes_validate.validate(manifest, "1.37", strict=True)
    (text,) = manifest["data"].values()
    (source,) = yaml.safe_load(Template(text).substitute(MONITOR_TOKEN="from-the-secret"))["datasources"]
    service, address = built["Service"], urlsplit(source["url"])
    assert address.netloc == f"{service['metadata']['name']}.default.svc:{service['spec']['ports'][0]['port']}"
    assert (source["name"], source["uid"], source["basicAuth"]) == (HISTORY_NAME, HISTORY_UID, True)

    daemon = start_daemon(
        {"token": "from-the-secret", "token_guards": "everything", "models": {"m": {"task": "binary"}}}
    )
    ask = partial(daemon.post, f"{address.path}/api/v1/query", data={"query": "1+1"})
    assert ask().status_code == 401
    assert ask(auth=(source["basicAuthUser"], source["secureJsonData"]["basicAuthPassword"])).ok
