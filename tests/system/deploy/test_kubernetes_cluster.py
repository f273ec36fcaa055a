"""The manifests of several workers, as kustomize builds them. Kubernetes itself is not started."""

import kubernetes_validate
import pytest
import yaml

from monitor.config.load import load
from tests.services.waiting import wait_for
from tests.system.deploy.tools import check


def build(kustomize, folder):
    manifests = yaml.safe_load_all(check(kustomize, "build", folder))
    return {each["metadata"]["name"] if each["kind"] == "Service" else each["kind"]: each for each in manifests}


@pytest.fixture(scope="module")
def built(kustomize):
    return build(kustomize, "deploy/kubernetes-cluster")


@pytest.fixture(scope="module")
def pod(built):
    return built["Deployment"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("release", ["1.28", "1.37"])
def test_each_fits_the_schema_of_kubernetes(built, release):
    assert built.keys() == {"ConfigMap", "Deployment", "PodDisruptionBudget", "model-monitor", "model-monitor-workers"}
    for manifest in built.values():
        kubernetes_validate.validate(manifest, release, strict=True)


def test_it_runs_the_single_daemons_image_under_the_same_restrictions(kustomize, pod):
    single = build(kustomize, "deploy/kubernetes")["Deployment"]["spec"]["template"]["spec"]
    assert pod["securityContext"] == single["securityContext"]
    for key in ("image", "securityContext", "args", "envFrom"):
        assert pod["containers"][0][key] == single["containers"][0][key]


def test_the_services_and_the_budget_select_the_workers_and_prometheus_finds_them_all(built):
    labels, headless = built["Deployment"]["spec"]["template"]["metadata"]["labels"], built["model-monitor-workers"]
    assert built["model-monitor"]["spec"]["selector"] == headless["spec"]["selector"] == labels
    assert built["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert (headless["spec"]["clusterIP"], headless["spec"]["publishNotReadyAddresses"]) == ("None", True)


def test_a_worker_has_its_scratch_folder_its_database_and_its_address(built, pod, tmp_path, monkeypatch):
    (container,) = pod["containers"]
    volumes, env = ({each["name"]: each for each in some} for some in (pod["volumes"], container["env"]))
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    folder, _, file = container["args"][-1].rpartition("/")
    assert mounted == {
        folder: {"name": "config", "configMap": {"name": built["ConfigMap"]["metadata"]["name"]}},
        env["TMPDIR"]["value"]: {"name": "scratch", "emptyDir": {}},
    }
    assert env["POD_IP"]["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
    for name, value in {"POD_IP": "127.0.0.7", "MONITOR_STATE": "postgresql://db/x", "MONITOR_TOKEN": "t"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / file).write_text(built["ConfigMap"]["data"][file])
    settings, port = load(tmp_path / file), container["ports"][0]["containerPort"]
    assert (settings.listen, settings.cluster.advertise) == (("0.0.0.0", port), ("127.0.0.7", port))
    assert settings.state.get_secret_value() == "postgresql://db/x"


def test_in_an_update_the_new_worker_gets_ready_beside_the_old_which_is_not_restarted(
    pod, kafka, postgres, start_daemon
):
    def passes(worker):
        probes = (pod["containers"][0][f"{kind}Probe"] for kind in ("startup", "liveness", "readiness"))
        return [worker.get(probe["httpGet"]["path"]).ok for probe in probes]

    source = {"bootstrap_servers": kafka.address} | {key: kafka.topic() for key in ("predictions", "outcomes", "group")}
    settings = {"state": postgres.database(), "kafka": source, "cluster": {"shards": 2, "session_timeout": "6s"}}
    old = start_daemon(settings | {"models": ["m"]})
    wait_for(lambda: all(passes(old)), "the old worker to be ready")
    new = start_daemon(settings | {"models": ["m", "added"]})
    wait_for(lambda: all(passes(new)), "the new worker to be ready")
    assert passes(old) == [True, True, False]
