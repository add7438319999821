"""`tf.train.Example` records as columns, through protobuf alone.

Parsing each record from Python costs microseconds a field. But records laid end to end are one
valid message, and protobuf merges it: under a schema where only the leaves repeat, one call
gives every key and value of a batch. Batches that are not regular enough go one by one.
"""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tpukit.data.batch import Batch
from tpukit.data.protobuf import message_classes
from tpukit.data.shards.fields import Describe, no_field
from tpukit.data.shards.shards import objects
from tpukit.errors import Error

# The numbers are those of TensorFlow's example.proto and feature.proto.
_SCHEMA = {
    "Example": "features:Features:1",
    "Features": "entries:Entry*:1",
    "Entry": "key:bytes:1 feature:Feature:2",
    "Feature": "strings:Strings:1 floats:Floats:2 integers:Integers:3",
    "Strings": "values:bytes*:1",
    "Floats": "values:float*:1",
    "Integers": "values:int64*:1",
    "MergedExample": "features:MergedFeatures:1",
    "MergedFeatures": "entries:MergedEntry:1",
    "MergedEntry": "keys:bytes*:1 features:bytes*:2",
    # Packed numbers look like bytes on the wire, so this keeps each record's apart.
    "MergedFeature": "strings:Strings:1 floats:Strings:2 integers:Strings:3",
}


@cache
def _messages() -> dict[str, Any]:
    return message_classes(_SCHEMA)


def parse_examples(
    records: Sequence[bytes], columns: Sequence[str] | None, describe: Describe
) -> Batch:
    """One array a feature. A single value is a scalar, and ragged lists are objects."""
    try:
        if (batch := _together(records, columns)) is not None:
            return batch
    except (DecodeError, UnicodeDecodeError):
        pass  # One by one, the record at fault is found.
    return _one_by_one(records, columns, describe)


def _together(records: Sequence[bytes], columns: Sequence[str] | None) -> Batch | None:
    entries = _messages()["MergedExample"].FromString(b"".join(records)).features.entries
    keys, features = entries.keys[:], entries.features[:]
    names = sorted(set(keys))
    if not names or not len(keys) == len(features) == len(names) * len(records):
        return None
    same_order = keys == keys[: len(names)] * len(records)
    batch = {}
    for name in names if columns is None else [column.encode() for column in columns]:
        if same_order and name in names:
            own = features[keys.index(name) :: len(names)]
        else:
            own = list(itertools.compress(features, map(name.__eq__, keys)))
        if len(own) != len(records) or (column := _column(own)) is None:
            return None
        batch[name.decode()] = column
    return batch


def _column(features: list[bytes]) -> np.ndarray | None:
    count = len(features)
    lists = _messages()["MergedFeature"].FromString(b"".join(features)).ListFields()
    # An empty list takes two bytes. With none such, as many values as records means one each.
    if len(lists) != 1 or min(map(len, features)) <= 2 or len(lists[0][1].values) != count:
        return None
    kind, packed = lists[0][0].name, lists[0][1].values[:]
    if kind == "strings":
        return objects(packed)
    sizes = np.fromiter(map(len, packed), np.int64, count)
    if not sizes.all():
        return None
    if kind == "floats":
        if (sizes != sizes[0]).any() or sizes[0] % 4:
            return None
        values = np.frombuffer(bytearray().join(packed), "<f4")
    else:
        content = np.frombuffer(b"".join(packed), np.uint8)
        ends = np.flatnonzero(content < 0x80)
        each = len(ends) // count
        if not each or not np.array_equal(ends[each - 1 :: each], np.cumsum(sizes) - 1):
            return None
        values = _varints(content, ends)
    return values if len(values) == count else values.reshape(count, -1)


def _varints(content: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Seven bits a byte, lowest first; a number ends with the byte whose top bit is clear."""
    if len(ends) == len(content):
        return content.astype(np.int64)
    # Four bytes from each number's start hold all of it, if it is a token, a count or an id.
    padded = np.concatenate([content, np.zeros(3, np.uint8)])
    words = np.empty(len(ends), "<u4")
    words[0] = padded[:4].view("<u4")[0]
    words[1:] = np.ndarray(len(content) - 1, "<u4", padded, offset=1, strides=1).take(ends[:-1])
    if (stops := ~words & 0x80808080).all():
        words &= (stops ^ (stops - 1)) & 0x7F7F7F7F  # Nothing past the first stop.
        words = (words & 0x007F007F) | (words & 0x7F007F00) >> 1
        return ((words & 0x3FFF) | (words & 0x3FFF0000) >> 2).astype(np.int64)
    values = content[ends].astype(np.uint64)
    sizes = np.diff(ends, prepend=-1)
    for back in range(1, min(int(sizes.max()), 10)):
        longer = (values << np.uint64(7)) | (content[ends - back] & 0x7F)
        values = np.where(sizes > back, longer, values)
    return values.view(np.int64)


def _one_by_one(
    records: Sequence[bytes], columns: Sequence[str] | None, describe: Describe
) -> Batch:
    rows = []
    for number, record in enumerate(records):
        try:
            entries = _messages()["Example"].FromString(record).features.entries
            row = {entry.key.decode(): entry.feature for entry in entries}
        except (DecodeError, UnicodeDecodeError):
            row = {}
        if not row:
            raise Error(
                f"{describe(number)} is not a tf.train.Example with features. For records of "
                "another kind, pass parse=, a function from bytes to an example."
            )
        rows.append(row)
    batch = {}
    for name in sorted(set().union(*rows)) if columns is None else columns:
        for number, row in enumerate(rows):
            if name not in row:
                raise no_field(describe(number), name, sorted(row))
        lists = [_values(row[name]) for row in rows]
        if len({(values.dtype, len(values)) for values in lists}) > 1:
            batch[name] = objects(lists)
        else:
            batch[name] = np.stack(lists)[:, 0] if len(lists[0]) == 1 else np.stack(lists)
    return batch


def _values(feature: Any) -> np.ndarray:
    if feature.HasField("floats"):
        return np.array(feature.floats.values[:], np.float32)
    if feature.HasField("strings"):
        return objects(feature.strings.values[:])
    return np.array(feature.integers.values[:], np.int64)
