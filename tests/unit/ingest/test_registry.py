"""How the reader handles each answer of a schema registry, and each Avro message."""

import gzip
import io
import json
from decimal import Decimal

import fastavro
import pytest

from monitor.config.kafka import SchemaRegistry
from monitor.core.times import MINUTE, monotonic_us
from monitor.ingest.kafka.registry import Registry, RegistryDown
from tests.unit.ingest.registry import StandIn, framed, zigzag

TEXT = {"schema": '"string"'}
MESSAGE = framed(7, b"\x04t1")


@pytest.fixture
def server():
    with StandIn({"/schemas/ids/1": TEXT}) as server:
        yield server


@pytest.fixture
def registry(server):
    return Registry(SchemaRegistry(url=server.url))


def read_patiently(registry, message):
    """Retry as the Kafka reader does. Return the result and the number of attempts."""
    for attempt in range(1, 20):
        try:
            return registry.read(message), attempt
        except RegistryDown:
            continue
    pytest.fail("the message holds up the stream")


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": each} for key, each in fields.items()]}


def array(items):
    return {"type": "array", "items": items}


def referring(*subjects):
    return TEXT | {"references": [{"name": each, "subject": each, "version": 1} for each in subjects]}


def test_a_schema_that_was_absent_is_asked_for_again_but_not_for_each_message(server, registry, monkeypatch):
    assert [registry.read(MESSAGE).reason for _ in range(3)] == ["unknown_schema"] * 3
    assert len(server.asked) == 1

    server.routes["/schemas/ids/7"] = TEXT
    for later in (MINUTE, 2 * MINUTE):
        monkeypatch.setattr("monitor.ingest.kafka.registry.monotonic_us", lambda later=later: monotonic_us() + later)
        assert (registry.read(MESSAGE), len(server.asked)) == ("t1", 2)


ANSWERS = {
    "a plain 404": ((404, b"<html>"), 1, "answered 404"),
    "422": ((422, b'{"error_code": 42201}'), 1, "answered 422"),
    "403": ((403, b'{"error_code": 40301}'), 5, "answered 403"),
    "500": ((500, b'{"error_code": 50001}'), 5, "answered 500"),
    "no JSON": ((200, b"<html>"), 5, "with no schema"),
    "a redirect to itself": ((302, b"", ("Location", "/schemas/ids/7")), 5, "gave no answer"),
    "a huge reply": ((200, gzip.compress(b" " * (5 << 20)), ("Content-Encoding", "gzip")), 5, "over 4 MiB"),
    "a schema that is no text": ({"schema": 5}, 1, "not valid Avro"),
    "an unknown type": ({"schema": '"shop.Nothing"'}, 1, "not valid Avro"),
    "a record without a name": ({"schema": '{"type": "record", "fields": 1}'}, 1, "not valid Avro"),
    "endless nesting": ({"schema": "[" * 100_000}, 1, "not valid Avro"),
    "a malformed reference": (TEXT | {"references": [{}]}, 1, "not valid Avro"),
    "a reference that is gone": (referring("gone"), 1, "nothing at /subjects/gone/versions/1"),
    "too many references": (referring(*(f"s{at}" for at in range(101))), 1, "over 100 other schemas"),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_a_bad_answer_about_one_schema_rejects_only_its_messages(server, registry, case):
    server.routes["/schemas/ids/7"], attempts, words = ANSWERS[case]
    server.routes |= {f"/subjects/s{at}/versions/1": TEXT for at in range(101)}
    found, tried = read_patiently(registry, MESSAGE)
    assert (found.reason, tried) == ("unknown_schema", attempts)
    assert words in found.detail
    assert registry.read(framed(1, b"\x04t1")) == "t1"


def test_references_in_a_circle_are_each_fetched_once(server, registry):
    server.routes |= {"/schemas/ids/7": referring("a"), "/subjects/a/versions/1": referring("a")}
    assert (registry.read(MESSAGE), len(server.asked)) == ("t1", 2)


@pytest.mark.parametrize("answer", [(503, b""), (401, b'{"error_code": 401}'), (404, b"<html>"), (200, b"<html>")])
def test_nothing_is_rejected_while_the_registry_fails_for_every_schema(server, registry, answer):
    server.answer = lambda path: answer
    for _ in range(10):
        with pytest.raises(RegistryDown, match=f"answered {answer[0]}"):
            registry.read(MESSAGE)


def test_a_passing_failure_rejects_nothing(server, registry):
    server.routes["/schemas/ids/7"] = 500, b""
    with pytest.raises(RegistryDown):
        registry.read(MESSAGE)
    server.routes["/schemas/ids/7"] = TEXT
    assert registry.read(MESSAGE) == "t1"


def test_a_binary_key_that_fits_no_schema_stays_as_it_is(registry):
    assert registry.read_key(framed(1, b"\x04t1")) == "t1"
    for key in (framed(-9, b"x" * 11), framed(9, b"x" * 11), (1 << 24).to_bytes(8)):
        assert registry.read_key(key) == key


def doubling(levels):
    schema = record("R0", a="null")
    for level in range(1, levels):
        schema = record(f"R{level}", a=schema, b=f"R{level - 1}")
    return schema


DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
WIDE = record("Wide", flag="boolean", **{f"n{at}": "null" for at in range(500)})
PAST_A_LIMIT = {
    "nulls": (array("null"), zigzag(3_000_000) + b"\0", "expand to over"),
    "nulls in a sized block": (array({"type": "null"}), zigzag(-3_000_000) + b"\0\0", "expand to over"),
    "empty records": (array(record("Empty")), zigzag(300_000) + b"\0", "expand to over"),
    "records that double": (doubling(18), b"", "expand to over"),
    "wide records of one byte": (array(WIDE), zigzag(1000) + b"\0" * 1001, "expand to over"),
    "a million numbers": (array("int"), zigzag(1_000_001) + b"\0" * 1_000_002, "over 1,000,000 values"),
    "a long chain": (record("Link", next=["null", "Link"]), b"\x02" * 600 + b"\0", "nested over 500"),
    "a long decimal": (DECIMAL, zigzag(20_000) + b"\x01" * 20_000, "decimal of over"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_avro_that_expands_past_a_limit_is_rejected(server, registry, case):
    schema, body, words = PAST_A_LIMIT[case]
    server.routes["/schemas/ids/7"] = {"schema": json.dumps(schema)}
    found = registry.read(framed(7, body))
    assert (found.reason, words in found.detail) == ("too_large", True)


def test_avro_within_the_limits_is_read_as_it_was_written(server, registry):
    schema = record(
        "shop.All",
        none=array("null"),
        vector=array("double"),
        tags={"type": "map", "values": ["null", "string", "long"]},
        kind={"type": "enum", "name": "Kind", "symbols": ["a", "b"]},
        digest={"type": "fixed", "name": "Digest", "size": 3},
        again="Digest",
        price=DECIMAL,
        flag="boolean",
        ratio="float",
        inner=["null", "All"],
    )
    value = {"none": [None] * 3, "vector": [0.25] * 5000, "tags": {"a": None, "b": "é", "c": -(2**63)}, "kind": "b"}
    value |= {"digest": b"abc", "again": b"def", "price": Decimal("12.50"), "flag": True, "ratio": 0.5, "inner": None}
    value |= {"inner": dict(value)}
    fastavro.schemaless_writer(body := io.BytesIO(), schema, value)
    server.routes["/schemas/ids/7"] = {"schema": json.dumps(schema)}
    assert registry.read(framed(7, body.getvalue())) == value
    assert registry.read(framed(7, body.getvalue()[:-9])).reason == "invalid_avro"
