"""The manifests with the lines for KServe's logger switched on. Kubernetes is not started, so no policy is enforced."""

import re
import shutil

import kubernetes_validate
import pytest
import yaml

from monitor.config.load import load
from tests.services.packages import ROOT
from tests.system.deploy.tools import check


@pytest.fixture(scope="module", params=[False, True], ids=["default", "with the API's policy"])
def opens_api(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, opens_api):
    deploy = shutil.copytree(ROOT / "deploy", tmp_path_factory.mktemp("manifests") / "deploy")
    for name in ("kustomization.yaml", "monitor.yml"):
        file = deploy / "kubernetes" / name
        text, count = re.subn(r"^# (?=components:|kserve_listen:)", "", file.read_text(), flags=re.MULTILINE)
        assert count == 1
        file.write_text(text)
    if opens_api:
        file = deploy / "kubernetes-kserve/kustomization.yaml"
        file.write_text(file.read_text().replace("# - api-policy.yaml", "- api-policy.yaml"))
    return deploy / "kubernetes"


@pytest.fixture(scope="module")
def built(kustomize, folder):
    manifests = yaml.safe_load_all(check(kustomize, "build", folder))
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


@pytest.mark.parametrize("release", ["1.28", "1.37"])
def test_each_fits_the_schema_of_kubernetes(built, release):
    for manifest in built.values():
        kubernetes_validate.validate(manifest, release, strict=True)


def test_only_inference_services_reach_the_open_port_and_only_by_its_own_service(built, folder, opens_api, monkeypatch):
    monkeypatch.setenv("MONITOR_TOKEN", "from-the-secret")
    settings = load(folder / "monitor.yml")
    labels = built["Deployment", "model-monitor"]["spec"]["template"]["metadata"]["labels"]
    own, usual = (built["Service", name]["spec"] for name in ("model-monitor-kserve", "model-monitor"))
    assert (own["selector"], [port["targetPort"] for port in own["ports"]]) == (labels, [settings.kserve_listen.port])
    assert own["publishNotReadyAddresses"]
    assert [port["targetPort"] for port in usual["ports"]] == ["http"]

    policies = [each["spec"] for (kind, _), each in built.items() if kind == "NetworkPolicy"]
    assert [policy["podSelector"] for policy in policies] == [{"matchLabels": labels}] * (1 + opens_api)
    rules = [rule for policy in policies for rule in policy["ingress"]]
    is_served = {"matchExpressions": [{"key": "serving.kserve.io/inferenceservice", "operator": "Exists"}]}
    assert sorted((port["port"], rule.get("from")) for rule in rules for port in rule["ports"]) == [
        *([(settings.listen.port, None)] if opens_api else []),
        (settings.kserve_listen.port, [{"podSelector": is_served}]),
    ]
