"""The parts of the manual that come from the code. `python -m docs.reference` rewrites them.

A page marks one with `<!-- KIND ARGUMENT -->` before it, and `<!-- end -->` after it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from monitor.config.schema import json_schema
from monitor.tasks.catalogue import TASKS

FOLDER = Path(__file__).parent
SCHEMA = FOLDER / "monitor.schema.json"
_MARKED = re.compile(r"(<!-- (settings|metrics) (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _default(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_default, value))
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _settings(name: str) -> str:
    schema = json_schema()
    section = schema if name == "Settings" else schema["$defs"][name]

    def rows() -> Iterator[list[str]]:
        for key, each in section["properties"].items():
            unset = "required" if key in section.get("required", ()) else ""
            default = _default(each["default"]) if "default" in each else unset
            yield [f"`{key}`", default, each["description"].replace("\n", " ")]

    return _table(["Key", "Default", "Meaning"], rows())


def _metrics(name: str) -> str:
    task = TASKS[name](cutoffs=(1,))
    watched = {re.sub(r"_at_\d+$", "_at_k", each) for each in task.watched_metrics}
    rows = [
        [
            f"`{metric.name.replace('_at_k', '_at_<k>')}`",
            metric.help,
            metric.better or "",
            "yes" * (metric.name in watched),
            "yes" * bool(metric.linearization),
        ]
        for metric in task.catalogue
    ]
    return _table(["Name", "Meaning", "Better", "Watched", "Testable"], rows)


def _filled(found: re.Match[str]) -> str:
    table = {"settings": _settings, "metrics": _metrics}[found[2]](found[3])
    return f"{found[1]}\n{table}\n\n{found[4]}"


def current() -> dict[Path, str]:
    """What each file should hold."""
    pages = {page: _MARKED.sub(_filled, page.read_text("utf-8")) for page in sorted(FOLDER.glob("*.md"))}
    return pages | {SCHEMA: json.dumps(json_schema(), indent=2) + "\n"}


if __name__ == "__main__":
    for path, text in current().items():
        path.write_text(text, "utf-8")
