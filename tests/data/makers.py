"""Writers of small files in each format, with the formats' own libraries where there are any."""

import io
import struct

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tpukit.data.stream import Share
from tpukit.training.feed import Feed


def picture(colour=(200, 0, 0), size=(8, 8), kind="PNG", mode="RGB", **options):
    return saved(Image.new(mode, size, colour), kind, **options)


def saved(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def write(folder, contents):
    for name, content in contents.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def varint(number):
    number, content = number % 2**64, b""
    while number > 127:
        content, number = content + bytes([number & 127 | 128]), number >> 7
    return content + bytes([number])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(**features):
    """A tf.train.Example. test_tfrecord.py holds this, and `framed`, to TensorFlow's own."""

    def feature(values):
        values = values if isinstance(values, list) else [values]
        if isinstance(values[0], bytes):
            return field(1, b"".join(field(1, value) for value in values))
        if isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        return field(3, field(1, b"".join(map(varint, values))))

    entries = (field(1, name.encode()) + field(2, feature(v)) for name, v in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(records):
    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(
        n + checksum(n) + r + checksum(r) for n, r in zip(lengths, records, strict=True)
    )


def write_array_record(path, records):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:4")
    for record in records:
        writer.write(record)
    writer.close()


def write_shards(folder, kind, count=103, shards=8):
    """Examples numbered from 0 in "n", with the label n % 3."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, numbers in enumerate(np.array_split(np.arange(count), shards)):
        path = folder / f"part-{shard:03d}.{kind}"
        records = [example(n=n, label=n % 3) for n in numbers.tolist()]
        if kind == "parquet":
            pq.write_table(pa.table({"n": numbers, "label": numbers % 3}), path, row_group_size=5)
        elif kind == "array_record":
            write_array_record(path, records)
        else:
            path.write_bytes(framed(records))
    return folder


def feed(data, batch_size=8, *, seed=0, host=0, hosts=1, plan=None):
    rows = np.arange(batch_size).reshape(hosts, -1)[host]
    return Feed(data, seed, Share(batch_size, rows, host, hosts), plan)


def whole(data):
    batches = list(data.batches(1000))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
