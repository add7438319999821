"""Examples a second from files to training batches: tpukit's readers beside their peers.

    python benchmarks/data_speed.py [--repeats 5] [--parts photos tfrecord]

The files are made on the spot, so the operating system has them cached. Contenders take turns,
and each figure is the median of its turns. No model runs.
"""

import argparse
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_sample_images

import tpukit as tk
from tpukit.data.shards.sharded import DEFAULT_WINDOW_ROWS
from tpukit.data.stream import Share
from tpukit.training.feed import Feed

PHOTOS, SHARDS = 2048, 16


def jpegs(count):
    """Crops of scikit-learn's two sample photographs, 500 x 375 at quality 90."""
    originals, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        top, left = random.integers(52), random.integers(140)
        crop = originals[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(crop).save(content := io.BytesIO(), "JPEG", quality=90)
        yield content.getvalue()


def rate(batches, count):
    started = time.perf_counter()
    for _ in batches:
        pass
    return count / (time.perf_counter() - started)


def fed(data, batch_size, count):
    """The batches that `fit` would send to the devices."""
    feed = Feed(data, 0, Share(batch_size, np.arange(batch_size)))
    return feed.batches(0, count // batch_size)


def report(title, turns):
    print(f"\n{title}")
    peer = statistics.median(next(iter(turn.values())) for turn in turns)
    for name in turns[0]:
        rates = [turn[name] for turn in turns]
        median = statistics.median(rates)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"  {name:<44} {median:>9,.0f}/s  {median / peer:5.2f}x  ({spread})")


def photos(folder, repeats):
    import keras

    contents = list(jpegs(128))
    for number in range(PHOTOS):
        (path := folder / str(number % 4) / f"{number}.jpg").parent.mkdir(exist_ok=True)
        path.write_bytes(contents[number % len(contents)])

    def turn():
        peer = keras.utils.image_dataset_from_directory(
            folder, image_size=(224, 224), verbose=False
        )
        data = tk.data.images(folder, size=224)
        return {
            "Keras image_dataset_from_directory": rate(peer, PHOTOS),
            "tpukit, first pass": rate(fed(data, 32, PHOTOS), PHOTOS),
            "tpukit, later pass": rate(fed(data, 32, PHOTOS), PHOTOS),
            "tpukit, later pass, as float32 on the host": rate(
                data.batches(32, shuffle=True), PHOTOS
            ),
        }

    size = statistics.mean(map(len, contents)) / 1000
    report(
        f"Photos of {size:.0f} kB, 500 x 375 to 224 x 224, batch 32",
        [turn() for _ in range(repeats)],
    )


def write_records(folder, values, count):
    """Shards of `count` examples in all, which cycle through these values of "x"."""

    def feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        if value.dtype.kind == "f":
            return tf.train.Feature(float_list=tf.train.FloatList(value=value))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=value))

    features = [{"x": feature(v), "y": feature(np.array([n % 10]))} for n, v in enumerate(values)]
    records = [tf.train.Example(features={"feature": f}).SerializeToString() for f in features]
    paths = [folder / f"{shard}.tfrecord" for shard in range(SHARDS)]
    with tf.io.TFRecordWriter(str(paths[0])) as writer:
        for number in range(count // SHARDS):
            writer.write(records[number % len(records)])
    for path in paths[1:]:
        path.write_bytes(paths[0].read_bytes())
    return list(map(str, paths))


def tuned(paths, spec, finish, batch_size, *, mix_rows):
    """Parallel reads, parsing by batch, and prefetch. Without `mix_rows`, each shard is batched
    by itself: that shuffles no rows, and shows the most that tf.data can do.
    """
    tune = tf.data.AUTOTUNE

    def parse(records):
        parsed = tf.io.parse_example(records, {"x": spec, "y": tf.io.FixedLenFeature([], tf.int64)})
        return finish(parsed["x"]), parsed["y"]

    def read(path):
        records = tf.data.TFRecordDataset(path, buffer_size=2**22)
        return records.batch(batch_size)

    shards = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    batches = shards.interleave(read, cycle_length=8, num_parallel_calls=tune, deterministic=False)
    if mix_rows:  # Interleaving whole batches, and not records, spares a thread switch a record.
        batches = batches.unbatch().shuffle(DEFAULT_WINDOW_ROWS).batch(batch_size)
    return batches.map(parse, num_parallel_calls=tune).prefetch(tune)


def decode_photos(contents):
    def decode(content):
        return tf.image.resize(tf.io.decode_jpeg(content, 3), (224, 224))

    return tf.map_fn(decode, contents, fn_output_signature=tf.float32)


def tfrecord(folder, repeats):
    random, fixed = np.random.default_rng(0), tf.io.FixedLenFeature
    kinds = {
        "32 floats": (random.random((256, 32)), 409_600, fixed([32], tf.float32), tf.identity, {}),
        "784 bytes of pixels": (
            [random.bytes(784) for _ in range(256)],
            204_800,
            fixed([], tf.string),
            lambda x: tf.reshape(tf.io.decode_raw(x, tf.uint8), (-1, 28, 28, 1)),
            {"types": {"x": ("uint8", (28, 28, 1))}},
        ),
        "512 tokens": (
            random.integers(50_000, size=(256, 512)),
            102_400,
            fixed([512], tf.int64),
            tf.identity,
            {},
        ),
        "a JPEG, to 224 x 224": (
            list(jpegs(128)),
            PHOTOS,
            fixed([], tf.string),
            decode_photos,
            {"image": "x", "size": 224},
        ),
    }
    for name, (values, count, spec, finish, options) in kinds.items():
        paths, size = write_records(folder, values, count), 32 if "image" in options else 256
        peer, bound = (tuned(paths, spec, finish, size, mix_rows=mix) for mix in (True, False))
        data = tk.data.tfrecord(paths, label="y", **options)
        turns = [
            {
                "Tuned tf.data": rate(peer, count),
                "tf.data, shuffling no rows": rate(bound, count),
                "tpukit": rate(fed(data, size, count), count),
            }
            for _ in range(repeats)
        ]
        report(f"TFRecord of {name}, batch {size}", turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--parts", nargs="+", choices=["photos", "tfrecord"], default=["photos", "tfrecord"]
    )
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            {"photos": photos, "tfrecord": tfrecord}[part](Path(scratch), arguments.repeats)
