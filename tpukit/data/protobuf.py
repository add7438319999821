"""Message classes from a few lines of schema, so that no compiled .proto file is needed."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_classes(schema: Mapping[str, str]) -> dict[str, Any]:
    """A class for each message. A field is "name:type:number", and a type ending in * repeats."""
    file = descriptor_pb2.FileDescriptorProto(
        name="tpukit.proto", package="tpukit", syntax="proto3"
    )
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for label, kind, number in (spelt.split(":") for spelt in fields.split()):
            field = message.field.add(name=label, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.rstrip("*")) in schema:
                field.type, field.type_name = field.TYPE_MESSAGE, f".tpukit.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"tpukit.{name}") for name in schema}
    return {name: message_factory.GetMessageClass(about) for name, about in found.items()}
