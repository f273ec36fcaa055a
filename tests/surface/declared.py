"""Lists the public names that the code declares. Each function yields (owner, name) pairs for `public.py`."""

import inspect
from typing import get_args, get_origin, get_type_hints, is_typeddict

import typer
import yaml

import monitor
from monitor.cli.app import create_app
from monitor.config.fields import EVENT_FIELDS
from monitor.config.match import ALERT_NAMES
from monitor.config.schema import json_schema
from monitor.report.schema import Report
from monitor.tasks.catalogue import TASKS
from tests.services.packages import ROOT


def commands(command=None, called="model-monitor"):
    command = command or typer.main.get_command(create_app())
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from ((called, f"argument{at}") for at, _ in enumerate(arguments, 1))
    for option in (each for each in command.params if each not in arguments):
        yield from ((called, flag if option.is_flag else f"{flag}=") for flag in option.opts)
        if option.envvar:
            yield called, f"${option.envvar}"
    for name, inner in getattr(command, "commands", {}).items():
        yield called, name
        yield from commands(inner, f"{called} {name}")


def settings():
    schema = json_schema()

    def walk(node, path):
        node = node | schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        choices = node.get("enum", [node.get("const")])
        yield from ((path, f"={choice}") for choice in choices if isinstance(choice, str))
        for key, inner in node.get("properties", {}).items():
            yield path, key
            yield from walk(inner, f"{path.rstrip('.')}.{key}")
        for inner in [*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", [])]:
            yield from walk(inner, path)
        for inner in (node.get("items"), node.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from walk(inner, path.removesuffix(".*") + ".*")

    return walk(schema, ".")


def report_keys():
    """Yields the report's keys. A type that recurs has its own keys listed each time, and its nested keys only once."""
    seen = set()

    def walk(kind, path):
        if not is_typeddict(kind):
            step = ".*" if get_origin(kind) in (dict, list) else ""
            for inner in get_args(kind):
                yield from [(path, f"={inner}")] if isinstance(inner, str) else walk(inner, path + step)
            return
        yield from ((path, key) for key in get_type_hints(kind))
        if kind not in seen:
            seen.add(kind)
            for key, inner in get_type_hints(kind).items():
                yield from walk(inner, f"{path.rstrip('.')}.{key}")

    return walk(Report, ".")


def metrics():
    return ((name, metric.name) for name, task in TASKS.items() for metric in task.catalogue)


def event_fields():
    return (("event", name) for name in EVENT_FIELDS)


def alerts():
    yield from (("daemon", name) for name in ALERT_NAMES)
    for path in sorted(ROOT.glob("deploy/prometheus/rules/*.yml")):
        rules = [rule for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]]
        yield from (("prometheus", rule["alert"]) for rule in rules if "alert" in rule)


def python_names():
    for name in monitor.__all__:
        yield "monitor", name
    client = monitor.Client("http://127.0.0.1:8077")
    members = {name: getattr(client, name) for name in dir(client) if not name.startswith("_")}
    yield from (("Client", name) for name in members)
    yield from (("Client.counts", name) for name in client.counts)
    methods = {f"Client.{name}": member for name, member in members.items() if callable(member)}
    for name, function in ({"Client": monitor.Client, "evaluate": monitor.evaluate} | methods).items():
        for at, each in enumerate(inspect.signature(function).parameters.values(), 1):
            yield f"{name}()", f"{at}:{each.name}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.name
