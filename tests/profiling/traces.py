"""Small traces in the form that accelerators' profilers write, with times in milliseconds."""

from tpukit.profiling.schema import message


class Plane:
    def __init__(self, space, name, **stats):
        self.proto, self._kinds, self._stats = space.planes.add(name=name), {}, {}
        self._add_stats(self.proto, stats)

    def _add_stats(self, holder, stats):
        for name, value in stats.items():
            if name not in self._stats:
                self._stats[name] = len(self._stats) + 1
                self.proto.stat_metadata.add(key=self._stats[name]).value.name = name
            field = {int: "int64", float: "double", str: "str", bytes: "bytes"}[type(value)]
            holder.stats.add(metadata_id=self._stats[name], **{f"{field}_value": value})

    def kind(self, name, **stats):
        if name not in self._kinds:
            self._kinds[name] = len(self._kinds) + 1
            entry = self.proto.event_metadata.add(key=self._kinds[name])
            entry.value.name = name
            self._add_stats(entry.value, stats)
        return self._kinds[name]

    def add(self, line, name, start, end, **stats):
        lines = [each for each in self.proto.lines if each.name == line]
        event = (lines[0] if lines else self.proto.lines.add(name=line)).events.add(
            metadata_id=self.kind(name),
            offset_ps=round(start * 1e9),
            duration_ps=round((end - start) * 1e9),
        )
        self._add_stats(event, stats)


def new_space():
    space = message("XSpace")()
    return space, Plane(space, "/host:CPU")


def tpu_steps(*, product=6, exchange=2, infeed=1, scope="encoder"):
    """Four steps of 10 ms on two TPUs. A loop holds each step's ops."""
    space, host = new_space()
    for number in range(2):
        tpu = Plane(space, f"/device:TPU:{number}", device_type_string="TPU v5 Lite")
        tpu.kind(
            "%fusion.1 = bf16[8] fusion()",
            hlo_category="convolution fusion",
            flops=591 * 10**9,
            bytes_accessed=10**8,
            tf_op=f"jit(step)/transpose(jvp({scope}))/dot_general:",
            source="/work/model.py:12",
        )
        for start in range(0, 40, 10):
            tpu.add("Steps", str(start), start, start + 10)
            tpu.add("XLA Ops", "%while.2 = () while()", start, start + product + exchange + infeed)
            for name, length in (
                ("infeed.3", infeed),
                ("fusion.1", product),
                ("all-reduce", exchange),
            ):
                text = "%fusion.1 = bf16[8] fusion()" if name == "fusion.1" else f"%{name} = x"
                tpu.add("XLA Ops", text, start, start + length)
                start += length
    for time, used in (1, 2**30), (5, 3 * 2**30), (9, 2**30):
        room = {"bytes_allocated": used, "bytes_available": 16 * 2**30 - used}
        host.add("main", "MemoryAllocation", time, time, **room)
    return space


def write(folder, space, name="host.xplane.pb"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(space.SerializeToString())
    return folder / name
