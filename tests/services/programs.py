"""Finds each program that the tests need: on the PATH, or else in the first package that provides it."""

import re
import shutil
import subprocess
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from tests.services.packages import SERVICES, Unavailable, fetching, from_conda_forge, from_debian, run

KAFKA_VERSION = "4.3.1"
OLDEST_JAVA = 17


def _find(names: list[str], *sources: Callable[[], Path], usable: Callable[[Path], bool] = Path.is_file) -> Path:
    for installed in filter(None, map(shutil.which, names)):
        if usable(Path(installed)):
            return Path(installed)
    reasons = []
    for source in sources:
        try:
            folder = source()
        except Unavailable as error:
            reasons.append(str(error))
            continue
        for name in names:
            if (folder / name).is_file():
                return folder / name
        reasons.append(f"{folder} does not have it")
    raise Unavailable(f"no usable {names[0]} is on the PATH, and it cannot be fetched: {'; '.join(reasons)}")


def _runs_kafka(java: Path) -> bool:
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    major = re.search(r'version "(\d+)', banner)
    return major is not None and int(major[1]) >= OLDEST_JAVA


@cache
def java() -> Path:
    return _find(["java"], partial(from_conda_forge, "openjdk", f">={OLDEST_JAVA}"), usable=_runs_kafka)


def keytool() -> Path:
    return java().resolve().with_name("keytool")


def kafka_jars() -> Path:
    """Return the folder of the broker's jars, which Maven resolves from `pom.xml`."""
    java_home = java().resolve().parents[1]
    with fetching(f"kafka-{KAFKA_VERSION}") as folder:
        if folder:
            run(
                _find(["mvn"], partial(from_conda_forge, "maven")),
                "--batch-mode",
                "--quiet",
                f"--file={Path(__file__).with_name('pom.xml')}",
                f"-Dkafka.version={KAFKA_VERSION}",
                f"-DoutputDirectory={folder}",
                f"-DmarkersDirectory={folder}",
                "dependency:copy-dependencies",
                # Some systems put only a launcher on the PATH, whose parent folder is no Java home.
                env={"JAVA_HOME": str(java_home)} if (java_home / "release").exists() else {},
            )
    return SERVICES / f"kafka-{KAFKA_VERSION}"


def prometheus() -> Path:
    return _find(["prometheus"], partial(from_debian, "prometheus"), partial(from_conda_forge, "prometheus"))


def promtool() -> Path:
    # Newer Debian releases give promtool a package of its own.
    return _find(
        ["promtool"],
        partial(from_debian, "prometheus"),
        partial(from_debian, "promtool"),
        partial(from_conda_forge, "prometheus"),
    )


def alertmanager() -> Path:
    return _find(["alertmanager", "prometheus-alertmanager"], _relocated_alertmanager)


def _relocated_alertmanager() -> Path:
    """Return a copy of Debian's Alertmanager that finds its templates from its working directory.

    Debian compiles the path of the templates into the program. The new path is equally long, so nothing else in the
    file moves.
    """
    original = from_debian("prometheus-alertmanager") / "prometheus-alertmanager"
    with fetching("alertmanager") as folder:
        if folder:
            shutil.copytree(original.parents[1] / "share" / "prometheus", folder / "share" / "prometheus")
            program = folder / "bin" / "alertmanager"
            program.parent.mkdir()
            program.write_bytes(original.read_bytes().replace(b"/usr/share/prometheus/", b"./../share/prometheus/"))
            program.chmod(0o755)
    return SERVICES / "alertmanager" / "bin"


def amtool() -> Path:
    return _find(["amtool"], partial(from_debian, "prometheus-alertmanager"))


def docker_compose() -> Path:
    return _find(["docker-compose"], partial(from_conda_forge, "docker-compose"), usable=_reads_compose_spec)


def _reads_compose_spec(compose: Path) -> bool:
    version = subprocess.run([compose, "version", "--short"], capture_output=True, text=True)
    return version.returncode == 0 and not version.stdout.startswith("1.")


def postgres() -> Path:
    """Return the PostgreSQL server program. Debian keeps it off the PATH, so Debian's folders are searched too."""
    installed = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/postgres")), reverse=True)
    return _find(["postgres", *installed], partial(from_conda_forge, "postgresql", ">=14")).resolve()


def seaweedfs() -> Path:
    """Return SeaweedFS, which serves the S3 protocol."""
    return _find(["weed"], partial(from_conda_forge, "seaweedfs", ">=4.18"))


def chromium() -> Path:
    """Return the system's Chromium. It is never fetched, because it needs dozens of system libraries."""
    if found := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None):
        return Path(found)
    raise Unavailable("no chromium is on the PATH; install the system's package, as with: apt-get install chromium")


ALL = (kafka_jars, prometheus, promtool, alertmanager, amtool, docker_compose, postgres, seaweedfs, chromium)
