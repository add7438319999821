"""Memory and start-up time as data grows. Memory is the peak of a fresh process.

python benchmarks/data_scale.py
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import tpukit as tk
from tpukit.data.stream import Share
from tpukit.training.feed import Feed


def feed(data, batch_size):
    return Feed(data, 0, Share(batch_size, np.arange(batch_size)))


def measured(function, *args):
    started = time.perf_counter()
    result = function(*args)
    # getrusage would count the memory of the process that started this one.
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    return (
        f"{result}: {time.perf_counter() - started:.1f} s, {int(peak.split()[1]) * 1.024e-3:.0f} MB"
    )


def afresh(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(process.submit(measured, function, *args).result(), flush=True)


def write_shard(folder, rows=20_000):
    """One shard of each format, with 256 floats a row. Links to it stand for the others."""
    import tensorflow as tf

    values = np.random.default_rng(0).random((rows, 256), np.float32)
    pq.write_table(pa.table({"x": list(values)}), folder / "parquet", row_group_size=5000)
    with tf.io.TFRecordWriter(str(folder / "tfrecord")) as writer:
        for row in values:
            features = {"x": {"float_list": {"value": row.tolist()}}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def linked(target, count):
    (folder := target.with_name(f"{target.name}-{count}")).mkdir()
    for number in range(count):
        (folder / f"{number}.{target.name}").symlink_to(target)
    return folder


def stream(folder):
    count = sum(len(batch["x"]) for batch in tk.data.load(folder).batches(256, shuffle=True))
    return f"A shuffled pass over {folder.name} ({count * 1024 / 1e9:.2f} GB)"


def index(folder):
    train, _ = (data := tk.data.images(folder)).split(0.1)
    next(feed(train, 32).batches(0, 1))
    return f"Index {len(data):,} image paths, split, and read a batch"


def plan(folder):
    opened = set()
    sys.addaudithook(lambda event, args: opened.add(str(args[0])) if event == "open" else None)
    train, _ = tk.data.tfrecord(folder).split(0.1)
    listed = sum(path.startswith(str(folder)) for path in opened)
    next(feed(train, 256).batches(0, 1))
    read = sum(path.startswith(str(folder)) for path in opened)
    return f"List and split 100,000 shards ({listed} opened), and read a batch ({read} opened)"


def restore(name, data, batch_size):
    """From a saved position to its next batch."""
    unbroken, positions = feed(data, batch_size), {}
    if isinstance(data, tk.data.Dataset):
        positions = {step: unbroken.position(step) for step in (100, 1_000_000)}
    else:
        for step, _ in enumerate(unbroken.batches(0, 1_000_000), 1):
            if step in (100, 1_000_000):
                positions[step] = unbroken.position(step)
    for step, position in positions.items():
        times = []
        for _ in range(9):
            started = time.perf_counter()
            (resumed := feed(data, batch_size)).restore(position)
            next(batches := resumed.batches(step, step + 1))
            times.append(time.perf_counter() - started)
            batches.close()
        print(f"Restore {name} at step {step:,}: {statistics.median(times) * 1e3:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_shard(root)
        for kind in ("tfrecord", "parquet"):
            for shards in (16, 160):
                afresh(stream, linked(root / kind, shards))

        (photos := root / "photographs").mkdir()
        for number in range(1000):
            Image.new("RGB", (8, 8)).save(photos / f"IMG_20240131_{number:08d}.jpeg")
        afresh(index, linked(photos, 3000))
        afresh(plan, linked(root / "tfrecord", 100_000))

        restore("a million rows in memory", tk.data.arrays(np.arange(1_000_000)), 256)
        restore("a TFRecord stream", tk.data.tfrecord(root / "tfrecord-160"), 1)
