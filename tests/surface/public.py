"""The list of public names, in public.txt. Running this module adds to it, and never takes from it.

A line is `KIND OWNER: NAME ...`. A flag that takes a value ends in `=`, a choice begins with it, and `~` is a space.
"""

from collections import defaultdict
from itertools import chain
from pathlib import Path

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


def _lines(kind):
    names = defaultdict(list)
    for owner, name in sorted(listed(kind) | present(kind)):
        names[owner].append(name)
    return [f"{kind} {owner}:{' '.join(its)}\n" for owner, its in names.items()]


if __name__ == "__main__":
    LIST.write_text("".join(line for kind in KINDS for line in _lines(kind)))
