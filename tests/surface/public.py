"""Compares the product's public names with the list in public.txt. `make surface` brings the list up to date.

A name is public if the manual shows it, literally or by a pattern. A line of the list is `KIND OWNER: NAME ...`. A flag
that takes a value ends in `=`, a choice begins with `=`, and `~` stands for a space. A name leaves the list only when
an upgrade step in CHANGELOG.md gives it in backticks.
"""

import re
from collections import defaultdict
from itertools import chain
from pathlib import Path

from tests.services.packages import ROOT
from tests.surface import declared, observed

LIST = Path(__file__).with_suffix(".txt")
KINDS = {
    "alert": declared.alerts,
    "command": declared.commands,
    "field": declared.event_fields,
    "http": observed.daemon_answers,
    "json": observed.printed_json,
    "metric": declared.metrics,
    "python": declared.python_names,
    "report": declared.report_keys,
    "series": lambda: chain(observed.model_series(), observed.declared_series()),
    "setting": declared.settings,
}


def present(kind):
    return {(owner, each) for owner, name in KINDS[kind]() for each in ("", name.replace(" ", "~"))}


def listed(kind):
    lines = [line.removeprefix(f"{kind} ") for line in LIST.read_text().splitlines() if line.startswith(f"{kind} ")]
    parts = (f"{line} ".partition(": ") for line in lines)
    return {(owner, name) for owner, _, names in parts for name in ["", *names.split()]}


def _word(owner, name):
    """Returns the name as the manual writes it. A positional argument goes by the name of its command."""
    text = name if name and not re.fullmatch(r"argument\d", name) else owner
    return re.findall(r"\w[\w-]*", text.rpartition(":")[2])[-1:]


def with_upgrade_step(names, changelog):
    steps = " ".join(re.findall(r"^### Upgrading\n(.*?)(?=^#|\Z)", changelog, re.MULTILINE | re.DOTALL))
    quoted = set(re.findall(r"\w[\w-]*", " ".join(re.findall(r"`([^`]*)`", steps)).replace("model_monitor_", "")))
    return {name for name in names if quoted.intersection(_word(*name))}


def compare(kind):
    """Returns three sets of names: removed without an upgrade step, removed with one, and not yet listed."""
    promised, found = listed(kind), present(kind)
    withdrawn = with_upgrade_step(promised - found, (ROOT / "CHANGELOG.md").read_text())
    return promised - found - withdrawn, withdrawn, found - promised


def _lines(kind):
    _, withdrawn, new = compare(kind)
    names = defaultdict(list)
    for owner, name in sorted(listed(kind) - withdrawn | new):
        names[owner] += [name] if name else []
    return [f"{kind} {owner}:{''.join(f' {name}' for name in its)}\n" for owner, its in names.items()]


if __name__ == "__main__":
    LIST.write_text("".join(line for kind in KINDS for line in _lines(kind)))
