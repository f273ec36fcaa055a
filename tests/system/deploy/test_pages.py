"""What a web page can do to the stack's other servers, each run on loopback with the flags that Compose gives it."""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
import requests

from tests.services import programs
from tests.services.fixtures import require
from tests.services.process import Process, answers
from tests.services.waiting import free_port
from tests.system.deploy import tools
from tests.system.deploy.test_compose import mounted, resolve


@pytest.fixture(scope="module")
def services(docker_compose):
    return resolve(docker_compose)


@pytest.fixture
def run(tmp_path):
    with ExitStack() as started:

        def start(name, command, url):
            process = Process(name, command, tmp_path, lambda: answers(f"{url}/-/ready"), command[0].parent)
            started.callback(process.kill)
            process.start()

        yield start


def flags_of(service, **replaced):
    """The service's command line, with paths and addresses that are valid outside its container."""
    flags = dict(flag.split("=", 1) for flag in service["command"])
    flags["--config.file"] = mounted(service, flags["--config.file"])
    return [f"{name}={value}" for name, value in (flags | replaced).items()]


def test_alertmanager_can_be_reached_only_through_its_proxy(services):
    alertmanager = services["alertmanager"]
    assert "ports" not in alertmanager
    proxy = services[alertmanager["network_mode"].removeprefix("service:")]
    (address,) = (flag.partition("=")[2] for flag in alertmanager["command"] if "web.listen-address" in flag)
    assert address.startswith("127.0.0.1:")
    assert f"proxy_pass http://{address};" in mounted(proxy, "/etc/nginx/nginx.conf").read_text()
    assert proxy["networks"]["default"]["aliases"] == ["alertmanager"]


def test_no_page_of_another_site_can_silence_an_alert(services, run, tmp_path):
    inner, outer = (f"127.0.0.1:{free_port()}" for _ in range(2))
    local = {"--storage.path": tmp_path / "data", "--web.listen-address": inner}
    run(
        "alertmanager",
        [require(programs.alertmanager), *flags_of(services["alertmanager"], **local)],
        f"http://{inner}",
    )
    config = mounted(services["alertmanager-proxy"], "/etc/nginx/nginx.conf").read_text()
    config = config.replace("/tmp/", f"{tmp_path}/").replace("127.0.0.1:9095", inner)
    (tmp_path / "nginx.conf").write_text(config.replace("listen 9093", f"listen {outer}"))
    nginx = [
        require(tools.nginx),
        "-e",
        "stderr",
        "-c",
        tmp_path / "nginx.conf",
        "-g",
        "daemon off; master_process off;",
    ]
    run("nginx", nginx, f"http://{outer}")

    start = datetime.now(UTC)
    silence = {"startsAt": start.isoformat(), "endsAt": (start + timedelta(days=1)).isoformat()}
    silence |= {"matchers": [{"name": "alertname", "value": ".+", "isRegex": True}], "createdBy": "a", "comment": "b"}

    def post(address, route="/api/v2/silences", **headers):
        return requests.post(f"http://{address}{route}", json=silence, headers=headers, timeout=30)

    assert post(inner, Origin="http://other.test").ok, "without the proxy, Alertmanager takes it"
    pages = [{"Origin": origin} for origin in ("http://other.test", "http://127.0.0.1:3000", "null")]
    pages += [{"Origin": "http://other.test:9093", "Host": "other.test:9093"}, {"Host": "other.test:9093"}]
    for headers in pages:
        assert [post(outer, route, **headers).status_code for route in ("/api/v2/silences", "/-/reload")] == [403] * 2
    for headers in ({}, {"Origin": f"http://{outer}"}, {"Host": "alertmanager:9093"}):
        assert post(outer, **headers).ok
    assert len(requests.get(f"http://{outer}/api/v2/silences", timeout=30).json()) == 4


def test_prometheus_lets_no_page_read_its_answers_or_stop_it(services, run, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (tmp_path / "empty.yml").write_text("{}")
    local = {"--config.file": tmp_path / "empty.yml", "--storage.tsdb.path": tmp_path, "--web.listen-address": address}
    run("prometheus", [require(programs.prometheus), *flags_of(services["prometheus"], **local)], f"http://{address}")
    page = {"headers": {"Origin": "http://other.test"}, "timeout": 30}
    reply = requests.get(f"http://{address}/api/v1/query?query=1", **page)
    assert (reply.ok, reply.headers.get("Access-Control-Allow-Origin")) == (True, None)
    assert requests.post(f"http://{address}/-/quit", **page).status_code == 403
