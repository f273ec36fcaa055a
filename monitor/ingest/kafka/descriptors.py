"""Builds the message types of a Protobuf schema from the file descriptors that a schema registry serves.

Only `registry.Registry` imports this module, once it meets a Protobuf schema, because it needs the extra `protobuf`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module

# Confluent's serializers do not register Google's common types. The import makes their absence a missing extra.
import google.type  # type: ignore[import-untyped]  # noqa: F401
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

Indexes = tuple[int, ...]
"""The place of a message type in its file: (1, 0) is the first type that is nested in the second."""

_GOOGLE_FILE = re.compile(r"google/(protobuf|type)/([a-z][a-z_]*)\.proto")
_ROOT_NAME = "<schema>"
_BYTES, _INT32, _UINT32 = (FieldDescriptorProto.Type.Value(f"TYPE_{name}") for name in ("BYTES", "INT32", "UINT32"))


def _confluent_type(name: str, **fields: "FieldDescriptorProto.Type.ValueType") -> FileDescriptorProto:
    file = FileDescriptorProto(package="confluent.type", syntax="proto3")
    message = file.message_type.add(name=name)
    for number, (field, kind) in enumerate(fields.items(), 1):
        message.field.add(name=field, number=number, type=kind, label=FieldDescriptorProto.LABEL_OPTIONAL)
    return file


_CONFLUENT_FILES = {
    # This file declares only options, which no message's bytes depend on.
    "confluent/meta.proto": FileDescriptorProto(),
    "confluent/type/decimal.proto": _confluent_type("Decimal", value=_BYTES, precision=_UINT32, scale=_INT32),
    "confluent/type/variant.proto": _confluent_type("Variant", metadata=_BYTES, value=_BYTES),
    "confluent/types/decimal.proto": FileDescriptorProto(
        dependency=["confluent/type/decimal.proto"], public_dependency=[0]
    ),
}


def message_types(schema: bytes, references: Mapping[str, bytes]) -> dict[Indexes, Descriptor]:
    """Return the message types that a schema declares. `references` has the files that it may import, by their paths.

    Each file is a serialized `FileDescriptorProto`. Raises ValueError or DecodeError if the schema is not valid.
    """
    pool, added, absent = DescriptorPool(), set[str](), list[str]()

    def add(path: str, file: FileDescriptorProto, importers: tuple[str, ...]) -> None:
        for imported in file.dependency:
            if imported in (*importers, path):
                raise ValueError(f"{imported} imports itself")
            if imported in added:
                continue
            if (found := _bundled_file(imported)) is None:
                # An import that only declares options may be absent. An empty file then serves as well.
                found = FileDescriptorProto.FromString(references.get(imported, b""))
                if imported not in references:
                    absent.append(imported)
            add(imported, found, (*importers, path))
        # A registry keeps no file names, and calls every file "default".
        file.name = path
        pool.AddSerializedFile(file.SerializeToString())
        added.add(path)

    root = FileDescriptorProto.FromString(schema)
    try:
        add(_ROOT_NAME, root, ())
    except TypeError as error:
        cause = f"; it has no reference for {', '.join(absent)}" if absent else ""
        raise ValueError(f"{error}{cause}") from None
    return {indexes: pool.FindMessageTypeByName(name) for indexes, name in _names(root.message_type, root.package, ())}


def _bundled_file(path: str) -> FileDescriptorProto | None:
    """Return one of the files that a producer may import without registering it, or None for any other path."""
    if path in _CONFLUENT_FILES:
        return FileDescriptorProto.FromString(_CONFLUENT_FILES[path].SerializeToString())
    if found := _GOOGLE_FILE.fullmatch(path):
        with suppress(ModuleNotFoundError):
            module = import_module(f"google.{found[1]}.{found[2]}_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    return None


def _names(messages: Sequence[DescriptorProto], scope: str, parent: Indexes) -> Iterator[tuple[Indexes, str]]:
    """Yield the place and the full name of each type. The type of a map's entries takes a place, but is no message."""
    for index, message in enumerate(messages):
        name = f"{scope}.{message.name}" if scope else message.name
        if not message.options.map_entry:
            yield (*parent, index), name
        yield from _names(message.nested_type, name, (*parent, index))
