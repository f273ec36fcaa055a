"""Protobuf schemas, and Confluent's own serializer, which registers them with a stand-in for the registry.

The schemas are built as descriptors, so that the tests need no protoc.
"""

import base64
from importlib import import_module
from uuid import UUID

from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from tests.unit.ingest.registry import StandIn

for _module in ("google.type.decimal_pb2", "google.type.date_pb2"):
    import_module(_module)


def message(name, *declarations):
    """Declare a message. A field is text such as "optional int32 label", "oneof string a" or "map string float b"."""
    proto = DescriptorProto(name=name)
    for declaration in declarations:
        if isinstance(declaration, DescriptorProto):
            proto.nested_type.append(declaration)
            continue
        *words, kind, field_name = declaration.split()
        field = proto.field.add(name=field_name, number=len(proto.field) + 1, label="LABEL_OPTIONAL")
        if words[:1] == ["map"]:
            entry = message(f"{field_name.title().replace('_', '')}Entry", f"{words[1]} key", f"{kind} value")
            entry.options.map_entry = True
            proto.nested_type.append(entry)
            words, kind = ["repeated"], entry.name
        if words == ["repeated"]:
            field.label = field.LABEL_REPEATED
        elif words:
            group = f"_{field_name}" if words == ["optional"] else "choice"
            if group not in [each.name for each in proto.oneof_decl]:
                proto.oneof_decl.add(name=group)
            field.oneof_index, field.proto3_optional = len(proto.oneof_decl) - 1, words == ["optional"]
        if kind.islower():
            field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind
    return proto


def file(name, *messages, imports=(), enums=None, syntax="proto3"):
    proto = FileDescriptorProto(name=name, package="shop", syntax=syntax, dependency=imports, message_type=messages)
    for enum, names in (enums or {}).items():
        proto.enum_type.add(name=enum, value=[{"name": each, "number": at} for at, each in enumerate(names)])
    return proto


def entry(proto, *references):
    """Return what a registry answers for a file under `format=serialized`. Each reference is version 1 of its path."""
    return {
        "schemaType": "PROTOBUF",
        "schema": base64.b64encode(proto.SerializeToString()).decode(),
        "references": [{"name": path, "subject": path, "version": 1} for path in references],
    }


COUNTRY = file("country.proto", enums={"Country": ["COUNTRY_UNSPECIFIED", "BR", "DE"]})
FEATURES = file(
    "shop/features.proto",
    message("Features", "Country country", "optional double amount", "repeated float text"),
    imports=["country.proto"],
)
EVENTS = file(
    "events.proto",
    message("Outcome", "uint64 id", "int64 ts", "int32 label"),
    message(
        "Call",
        "map string string tags",
        message("Row", "uint64 id", "float score", "Features features"),
        "google.protobuf.Timestamp served_at",
        "repeated Row rows",
    ),
    message("Key", "string order_id"),
    message(
        "Kinds",
        *("oneof int32 left", "oneof string right", "optional int32 maybe", "int32 label", "bool is_fraud"),
        *("string id", "uint64 big", "sint64 small", "bytes blob", "float single", "double ratio"),
        *("Country country", "Verdict verdict", "repeated Verdict verdicts", "repeated float vector"),
        *("map int32 float by_class", "map bool Key by_flag", "Kinds inner", "google.protobuf.Int32Value wrapped"),
        *("google.protobuf.FloatValue wrapped_float", "google.protobuf.Timestamp at", "google.protobuf.Duration took"),
        *("google.protobuf.Struct extra", "confluent.type.Decimal price", "google.type.Date day"),
        "google.type.Decimal cost",
    ),
    imports=[
        *("shop/features.proto", "country.proto", "confluent/meta.proto", "confluent/type/decimal.proto"),
        *(f"google/protobuf/{name}.proto" for name in ("timestamp", "duration", "wrappers", "struct")),
        *("google/type/date.proto", "google/type/decimal.proto"),
    ],
    enums={"Verdict": ["GOOD", "FRAUD"]},
)
EVENTS.message_type[0].field[0].options.MergeFromString(b"\x82\x44\x05\x1a\x03PII")  # (confluent.field_meta).tags
_pool = descriptor_pool.Default()
for _file in (COUNTRY, FEATURES, EVENTS):
    _pool.Add(_file)
Outcome, Call, Row, Key, Kinds = (
    message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"shop.{name}"))
    for name in ("Outcome", "Call", "Call.Row", "Key", "Kinds")
)
FRAMINGS = {
    "id": {},
    "guid": {"schema.id.serializer": lambda payload, _, schema_id: schema_id.guid_to_bytes() + payload},
    "header": {"schema.id.serializer": header_schema_id_serializer},
}


class ProtobufStandIn(StandIn):
    """Gives a Protobuf schema as text unless it is asked for `format=serialized`, as Confluent's registry does."""

    can_serialize = True

    def __init__(self, routes=()):
        super().__init__(routes)
        self._client = SchemaRegistryClient.new_client({"url": "mock://"})
        self._serializers = {}

    def answer(self, path):
        route, _, query = path.partition("?")
        found = self.routes.get(route)
        is_protobuf = isinstance(found, dict) and found.get("schemaType") == "PROTOBUF"
        if is_protobuf and not self.is_down and not (self.can_serialize and "format=serialized" in query):
            return 200, b'{"schemaType": "PROTOBUF", "schema": "syntax = \\"proto3\\";"}'
        return super().answer(path)

    def serialize(self, value, framing="id", field="value", **options):
        """Return the bytes and the Kafka headers that Confluent's serializer gives, and serve what it registers."""
        kind, context = (type(value), framing, field), SerializationContext("topic", field, [])
        if is_new := kind not in self._serializers:
            options |= FRAMINGS[framing] | {"subject.name.strategy.type": "RECORD"}
            self._serializers[kind] = ProtobufSerializer(type(value), self._client, options)
        data = self._serializers[kind](value, context)
        for subject in self._client.get_subjects() if is_new else ():
            self._serve(self._client.get_latest_version(subject))
        return data, context.headers

    def _serve(self, registered):
        # Confluent's registry keeps no file's name.
        proto = FileDescriptorProto.FromString(base64.b64decode(registered.schema.schema_str))
        proto.name = "default"
        served = entry(proto) | {"references": [each.to_dict() for each in registered.schema.references or ()]}
        self.routes[f"/schemas/ids/{registered.schema_id}"] = served
        self.routes[f"/schemas/guids/{UUID(registered.guid)}"] = served
        self.soft_deleted[f"/subjects/{registered.subject.replace('/', '%2F')}/versions/{registered.version}"] = served
