"""The check behind ConfigFileError: an included file is wrong, and was not applied.

The daemon runs this check for itself, after each start and reload. A file has one alert for each set of tags among its
models, so that every team concerned is told, and they all form one incident.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.config.last_good import WrongFile
from monitor.config.match import CONFIG_FILE_ERROR
from monitor.core.times import MAX_TIME

MAX_NAMES, MAX_LINES, MAX_LINE_LENGTH = 3, 4, 400
"""How many models, and how much of the error, a summary gives."""


def check_files(wrong: Sequence[WrongFile], wall: int, firing: Firing) -> Iterator[Finding]:
    """Yields the breaches and then the recoveries, so that a file's incident goes on when only its tags change."""
    breached = set()
    for file in wrong:
        owners = defaultdict(list)
        for model, tags in file.tags.items():
            owners[tuple(tags.items())].append(model)
        for pairs, models in owners.items():
            key = AlertKey(CONFIG_FILE_ERROR, rule=repr((file.name, pairs)))
            breached.add(key)
            named = tuple(filter(None, models))
            yield Breach(key, wall, "warning", summary(file), file=file.name, models=named, tags=pairs)
    yield from (Recovered(key, MAX_TIME) for key in firing if key.name == CONFIG_FILE_ERROR and key not in breached)


def consequence(file: WrongFile) -> str:
    """Says what has become of a wrong file's models."""
    sentences = [f"{file.name} was not applied."]
    if file.kept:
        sentences.append(f"Running under the last good settings: {_listed(file.kept)}.")
    if file.stopped:
        sentences.append(f"Not monitored: {_listed(file.stopped)}.")
    if not (file.kept or file.stopped):
        sentences.append("None of its models is monitored.")
    return " ".join(sentences)


def summary(file: WrongFile) -> str:
    """Returns the consequence and the first errors, in one line."""
    lines = [line.strip() for line in file.error.splitlines()]
    shown = [line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]}…" for line in lines[:MAX_LINES]]
    sentences = [line if line.endswith((".", ":", "?", "…")) else f"{line}." for line in shown]
    if lines[MAX_LINES:]:
        sentences.append("The log has the full error.")
    return " ".join([consequence(file), *sentences])


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more
