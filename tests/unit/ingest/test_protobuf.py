"""Protobuf under a schema registry, and schema ids in Kafka headers. The messages are from Confluent's serializer."""

import io
import json
import math
import random
import sys
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from operator import itemgetter
from uuid import UUID

import fastavro
import numpy as np
import pytest
from google.protobuf import json_format

from monitor.config.kafka import SchemaRegistry
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.ingest.batch import Unreadable
from monitor.ingest.decoder import Decoder
from monitor.ingest.kafka import protobuf
from monitor.ingest.kafka.client import Messages
from monitor.ingest.kafka.messages import as_records
from monitor.ingest.kafka.registry import Registry, RegistryDown
from tests.driver import START, column, records
from tests.unit.ingest.protos import FRAMINGS, Call, Key, Kinds, Outcome, ProtobufStandIn, Row, entry, file, message
from tests.unit.ingest.registry import framed, zigzag

UNSET = dict.fromkeys(field.name for field in Kinds.DESCRIPTOR.fields) | {
    **{"label": 0, "is_fraud": False, "id": "", "big": 0, "small": 0, "blob": b"", "single": 0.0, "ratio": 0.0},
    **{"verdict": "GOOD", "verdicts": [], "vector": [], "by_class": {}, "by_flag": {}},
}
FULL = Kinds(
    **{"left": 0, "maybe": 0, "label": 1, "is_fraud": True, "id": "é", "big": 2**64 - 1, "small": -(2**63)},
    **{"blob": b"\xff", "single": 0.7, "ratio": 0.1, "country": "DE", "verdict": 7, "verdicts": [0, 1]},
    **{"vector": [0.1, 0.9], "by_class": {2: 0.3, 0: 0.0}, "by_flag": {True: Key()}, "inner": {}, "wrapped": {}},
    **{"wrapped_float": {"value": 0.7}, "at": {"seconds": START // 10**6, "nanos": 1999}},
    **{"took": {"seconds": -1, "nanos": -500_000_000}, "extra": {"a": [0, None, "", False], "b": {"c": 1.5}, "d": []}},
    **{"price": {"value": (-1250).to_bytes(2, signed=True), "scale": 2}, "day": {"year": 2026, "month": 3, "day": 4}},
    cost={"value": "2.50"},
)


@pytest.fixture
def server():
    with ProtobufStandIn() as server:
        yield server


@pytest.fixture
def registry(server):
    return Registry(SchemaRegistry(url=server.url))


def fetched(registry, sent, kind="prediction"):
    """Return the records for Kafka messages, each a value, its headers and perhaps a key."""
    offsets, values = np.arange(len(sent)), [each[0] for each in sent]
    messages = Messages(offsets, offsets, values, 0, [(*each, None) for each in sent], itemgetter(2), itemgetter(1))
    found = as_records("topic", kind, {0: messages}, registry, reads_keys=True)
    return replace(found, topic=None, arrivals=np.full(len(sent), START))


def decoded(model, found):
    return Decoder({"m": ModelSettings.model_validate(model)}).decode(found)


def read(server, registry, value, **options):
    return fetched(registry, [server.serialize(value, **options)]).payloads[0]


def delimited(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def varint(number):
    return zigzag(number >> 1 ^ -(number & 1))


@pytest.mark.parametrize("options", [*({"framing": each} for each in FRAMINGS), {"skip.known.types": False}], ids=str)
def test_every_kind_of_field_is_read(server, registry, options):
    assert read(server, registry, Kinds(), **options) == UNSET
    assert read(server, registry, FULL, **options) == {
        **{"left": 0, "right": None, "maybe": 0, "label": 1, "is_fraud": True, "id": "é", "big": 2**64 - 1},
        **{"small": -(2**63), "blob": b"\xff", "single": 0.7, "ratio": 0.1, "country": "DE", "verdict": 7},
        **{"verdicts": ["GOOD", "FRAUD"], "vector": [0.1, 0.9], "by_class": {"0": 0.0, "2": 0.3}, "inner": UNSET},
        **{"by_flag": {"true": {"order_id": ""}}, "wrapped": 0, "wrapped_float": 0.7, "took": -1.5, "cost": "2.50"},
        **{"at": datetime(2026, 1, 1, 0, 0, 0, 1, UTC), "extra": {"a": [0, None, "", False], "b": {"c": 1.5}, "d": []}},
        **{"price": Decimal("-12.50"), "day": date(2026, 3, 4)},
    }
    assert len(server.asked) == len(set(server.asked))


@pytest.mark.parametrize("framing", FRAMINGS)
def test_the_indexes_choose_the_message(server, registry, framing):
    sent = [server.serialize(each, framing) for each in (Outcome(), Key(order_id="a"), Row(id=5))]
    assert fetched(registry, sent).payloads == [
        {"id": 0, "ts": 0, "label": 0},
        {"order_id": "a"},
        {"id": 5, "score": 0.0, "features": None},
    ]


@pytest.mark.parametrize("length", [3, 3000])
def test_a_32_bit_float_is_the_number_that_protobuf_writes_in_json(server, registry, length):
    numbers = [0.7, *np.round(np.random.default_rng(0).normal(size=length), 4).tolist()]
    sent = Kinds(vector=[*numbers, math.inf, math.nan])
    *found, infinite, undefined = read(server, registry, sent)["vector"]
    assert found == numbers == json_format.MessageToDict(sent)["vector"][:-2]
    assert (infinite, math.isnan(undefined)) == (math.inf, True)


def test_unset_fields_decode_as_the_plain_events_that_they_mean(server, registry):
    model = {"task": "binary", "threshold": 0.7, "fields": {"score": "single", "ts": "small", "label": "maybe"}}
    pairs = [
        (Kinds(id="a", single=0.7, maybe=0), {"id": "a", "single": 0.7, "maybe": 0}),
        (Kinds(id="b", small=START - 5), {"id": "b", "single": 0, "small": START - 5}),
        (Kinds(single=0.5), {"single": 0.5}),
        (Kinds(id="c", single=math.nan), {"id": "c"}),
    ]
    found = decoded(model, fetched(registry, [server.serialize(sent) for sent, _ in pairs]))
    assert found.events == decoded(model, records("prediction", [plain for _, plain in pairs], START)).events
    assert [reject.reason for reject in found.rejects] == ["missing_id", "missing_output"]
    assert (column(found, "ts"), column(found, "served")) == ([START, START - 5], [1, 0])
    assert column(found, "value", "outcome_fields") == [0]


def test_a_timestamp_out_of_range_rejects_only_an_event_that_reads_it(server, registry):
    found = fetched(registry, [server.serialize(Kinds(id="a", at={"seconds": START // 1000}))])
    model = {"task": "binary", "fields": {"score": "ratio"}}
    assert decoded(model, found).rejects == []
    assert decoded(model | {"fields": {"score": "ratio", "ts": "at"}}, found).rejects[0].reason == "bad_ts"


def test_an_embedding_is_the_same_in_protobuf_avro_and_json(server, registry):
    model = {"task": "binary", "features": {"text": "embedding"}}
    vectors = np.random.default_rng(1).normal(size=(3, 384)).astype(np.float32)
    events = [{"id": at, "score": 0.5, "features": {"text": each}} for at, each in enumerate(vectors.tolist(), 1)]
    text = {"name": "text", "type": {"type": "array", "items": "float"}}
    fields = {"id": "long", "score": "double", "features": {"type": "record", "name": "F", "fields": [text]}}
    schema = {"type": "record", "name": "R", "fields": [{"name": name, "type": kind} for name, kind in fields.items()]}
    server.routes["/schemas/ids/70"], sent = {"schema": json.dumps(schema)}, []
    for event in events:
        fastavro.schemaless_writer(body := io.BytesIO(), schema, event)
        sent += [server.serialize(Row(**event)), (framed(70, body.getvalue()), []), (json.dumps(event).encode(), [])]
    found = column(decoded(model, fetched(registry, sent)), "feature_0")
    assert found == [vector.tobytes() for vector in vectors for _ in range(3)]


def test_a_schema_id_in_a_header_serves_every_type_of_schema(server, registry):
    guid, value, key = UUID(int=9), "__value_schema_id", "__key_schema_id"
    server.routes[f"/schemas/guids/{guid}"] = {"schema": '"string"'}
    server.routes["/schemas/ids/70"] = {"schema": "{}", "schemaType": "JSON"}
    avro, as_json = b"\1" + guid.bytes, framed(70, b"")
    order, headers = server.serialize(Key(order_id="o1"), "header", "key")
    found = fetched(
        registry,
        [
            (b"\x04t1", [(value, as_json), (value, avro), (key, avro)], b"\x04k1"),
            (b'{"a": 1}', [(value, as_json), *headers], order),
            (avro + b"\x04t2", [(value, None)], server.serialize(Key(order_id="o2"), "guid", "key")[0]),
            (None, [(value, avro)]),
            (b"{}", [(value, b"7")]),
            (framed(70, b"{}"), [(value, avro)]),
            (b"{}", [(key, framed(71, b""))], b"k"),
        ],
    )
    assert found.payloads[:4] == ["t1", {"a": 1}, "t2", None]
    assert [found.envelope(at)[0] for at in range(3)] == ["k1", {"order_id": "o1"}, {"order_id": "o2"}]
    assert [each.reason for each in found.payloads[4:]] == ["unknown_schema", "invalid_avro", "unknown_schema"]
    assert found.payloads[-1].detail.startswith("its key: schema 71")


def test_a_proto2_field_that_is_not_set_is_missing(server, registry):
    old = file("", message("Old", "int32 label", "Kind kind"), enums={"Kind": ["A"]}, syntax="proto2")
    old.message_type[0].field[0].default_value = "1"
    server.routes["/schemas/ids/7"] = entry(old)
    assert registry.read(framed(7, b"\0\x10\x05")) == {"label": None, "kind": None}
    assert registry.read(framed(7, b"\0\x08\0\x10\0\x18\x01")) == {"label": 0, "kind": "A"}


def test_a_descriptor_may_be_as_loose_as_a_registry_builds_it_from_text(server, registry):
    """Such a descriptor has relative type names, no kind beside a type name, and no label on a plain field."""
    loose = file("default", message("M", "int32 label", "map string Kind tags", "M next"), enums={"Kind": ["A"]})
    declared = loose.message_type[0]
    declared.nested_type[0].name = declared.field[1].type_name = "tagsEntry"
    for field in (declared.field[0], declared.field[2], *declared.nested_type[0].field):
        field.ClearField("label")
    server.routes["/schemas/ids/7"] = entry(loose)
    found = registry.read(framed(7, b"\0" + delimited(2, delimited(1, b"a"))))
    assert found == {"label": 0, "tags": {"a": "A"}, "next": None}


def chain(length):
    """Return the routes of schema 7, which imports a file that imports the next, and so on."""
    routes = {f"/subjects/f{at}/versions/1": (f"f{at + 1}",) for at in range(length - 1)}
    routes |= {f"/subjects/f{length - 1}/versions/1": (), "/schemas/ids/7": ("f0",)}
    return {
        route: entry(file("", message(f"M{at}"), imports=imports), *imports)
        for at, (route, imports) in enumerate(routes.items())
    }


BAD_SCHEMAS = {
    "a circle": (chain(2) | {"/subjects/f1/versions/1": entry(file("", imports=["f0"]), "f0")}, "f0 imports itself"),
    "a long chain": (chain(101), "over 100 other schemas"),
    "a reference that is gone": ({"/schemas/ids/7": entry(file(""), "gone")}, "nothing at /subjects/gone/versions/1"),
    "an import with no reference": (
        {"/schemas/ids/7": entry(file("", message("M", "Other other"), imports=["other.proto"]))},
        "no reference for other.proto",
    ),
    "no descriptor": ({"/schemas/ids/7": {"schemaType": "PROTOBUF", "schema": "AAAA"}}, "not valid Protobuf"),
    "another type": ({"/schemas/ids/7": {"schemaType": "XML", "schema": ""}}, "it is XML"),
}


@pytest.mark.parametrize("case", BAD_SCHEMAS)
def test_a_bad_schema_rejects_only_its_messages(server, registry, case):
    routes, words = BAD_SCHEMAS[case]
    server.routes |= routes | {"/schemas/ids/8": entry(file("", message("M"), imports=["buf/validate/validate.proto"]))}
    found = registry.read(framed(7, b"\0"))
    assert found.reason == "unknown_schema"
    assert words in found.detail
    assert registry.read(framed(8, b"\0")) == {}


def test_references_up_to_the_limit_are_followed(server, registry):
    server.routes |= chain(100)
    assert registry.read(framed(7, b"\0")) == {}


def test_a_registry_that_gives_only_text_is_named_as_the_cause(server, registry):
    server.can_serialize = False
    found = read(server, registry, Outcome())
    assert (found.reason, "supports `format=serialized`" in found.detail) == ("unknown_schema", True)


def test_nothing_is_rejected_while_the_registry_is_down(server, registry):
    server.is_down = True
    with pytest.raises(RegistryDown):
        read(server, registry, Outcome(), framing="header")
    server.is_down = False
    assert read(server, registry, Outcome(), framing="header")["label"] == 0


@pytest.mark.parametrize(("extra", "module"), [("avro", "fastavro"), ("protobuf", protobuf.__name__)])
def test_a_missing_extra_rejects_only_the_messages_that_need_it(server, monkeypatch, extra, module):
    server.routes |= {"/schemas/ids/7": {"schema": '"int"'}, "/schemas/ids/8": entry(file("", message("M")))}
    needing, other = (7, 8) if extra == "avro" else (8, 7)
    with monkeypatch.context() as without:
        without.setitem(sys.modules, module, None)
        registry = Registry(SchemaRegistry(url=server.url))
        assert not isinstance(registry.read(framed(other, b"\0")), Unreadable)
        found = registry.read(framed(needing, b"\0"))
        assert (found.reason, f"needs the extra `{extra}`" in found.detail) == ("unknown_schema", True)


def test_a_registry_needs_one_of_the_extras(server, monkeypatch):
    for module in ("fastavro", "google.protobuf"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match="needs the extra `avro` or `protobuf`"):
        Registry(SchemaRegistry(url=server.url))


def nested(depth):
    return delimited(4, nested(depth - 1)) if depth else b""


WIDE = file(
    "",
    message(
        *("Batch", "repeated Wide rows", "repeated int32 counts", "confluent.type.Decimal price", "Batch next"),
        *("int32 label", "map string string tags", "repeated double vector"),
    ),
    message("Wide", *(f"double x{at}" for at in range(499))),
    imports=["confluent/type/decimal.proto"],
)
BAD_MESSAGES = {
    "no indexes": (b"", "invalid_protobuf", "cut off"),
    "an index past the end": (b"\2\4", "invalid_protobuf", "indexes [2]"),
    "a negative index": (b"\2\1", "invalid_protobuf", "indexes [-1]"),
    "the index of a map's entry": (b"\4\0\0", "invalid_protobuf", "indexes [0, 0]"),
    "endless indexes": (zigzag(10**9), "invalid_protobuf", "does not start with message indexes"),
    "a cut message": (b"\0\x28", "invalid_protobuf", "not Protobuf of the schema 7"),
    "a label of another type": (b"\0" + delimited(5, b"1"), "invalid_protobuf", "shop.Batch.label"),
    "wide rows of two bytes": (b"\0" + delimited(1, b"") * 10, "too_large", "expand to over 4,736"),
    "a million numbers": (b"\0" + delimited(2, b"\1" * 1_000_000), "too_large", "over 1,000,000 values"),
    "a long chain": (b"\0" + nested(101), "too_large", "nested over 100"),
    "a long decimal": (b"\0" + delimited(3, delimited(1, b"\1" * 1001)), "too_large", "decimal of over"),
    "a large scale": (b"\0" + delimited(3, b"\x18" + varint(2**31 - 1)), "too_large", "scale over"),
}


@pytest.mark.parametrize("case", BAD_MESSAGES)
def test_a_bad_message_is_rejected_with_its_cause(server, registry, case):
    body, reason, words = BAD_MESSAGES[case]
    server.routes["/schemas/ids/7"] = entry(WIDE)
    found = registry.read(framed(7, body))
    assert found.reason == reason
    assert words in found.detail


def test_a_message_within_the_limits_is_read(server, registry):
    server.routes["/schemas/ids/7"] = entry(WIDE)
    assert len(registry.read(framed(7, b"\0" + delimited(1, b"") * 9))["rows"]) == 9
    assert isinstance(registry.read(framed(7, b"\0" + nested(100))), dict)
    unknown_group = b"\x7b\x08\x01\x7c"
    body = delimited(7, bytes(8 * 200_000)) + unknown_group + delimited(2, b"\x80\1" * 600_000) + b"\x28\1"
    found = registry.read(framed(7, b"\0" + body))
    assert (len(found["vector"]), len(found["counts"]), found["label"]) == (200_000, 600_000, 1)


def test_damaged_messages_are_each_read_or_rejected_alone(server, registry, monkeypatch):
    chance, sent = random.Random(0), []
    call = Call(tags={"a": "b"}, rows=[Row(id=1, score=0.5, features={"text": [1, 2]})] * 2)
    for _ in range(1500):
        data, headers = server.serialize(chance.choice([FULL, call]), chance.choice(["id", "header"]))
        at = chance.randrange(0 if headers else 5, len(data))
        sent.append((data[:at] + chance.randbytes(chance.randrange(3)) + data[at + chance.randrange(3) :], headers))
    found = fetched(registry, sent)
    reasons = [getattr(each, "reason", "read") for each in found.payloads]
    assert set(reasons) <= {"read", "invalid_protobuf", "too_large"}
    assert min(reasons.count("read"), reasons.count("invalid_protobuf")) > 100

    fields = {"score": "single", "ts": "at", "version": "price", "unit": "big", "label": "wrapped"}
    batch = decoded({"task": "binary", "fields": fields, "features": {"vector": "embedding"}}, found)
    assert len(column(batch, "ts")) + len(batch.rejects) == len(sent)
    assert "undecodable" not in {reject.reason for reject in batch.rejects}

    # The scan before a large message refuses nothing that the library reads.
    monkeypatch.setattr(protobuf._MessageType, "_most_values_per_byte", property(lambda _: math.inf))
    scanned = fetched(registry, sent).payloads
    assert [isinstance(each, Unreadable) for each in scanned] == [reason != "read" for reason in reasons]
