"""Reading the `.xplane.pb` files that the profilers of JAX and TensorFlow write."""

import re
from collections.abc import Iterator
from typing import Any

from tpukit.profiling.hlo import Program
from tpukit.profiling.schema import message
from tpukit.profiling.sources import layer_of
from tpukit.profiling.trace import Device, Event, Marker, Site, Trace, kind_of

STEPS_STAT = "tpukit_steps"
_DEVICE = re.compile(r"/device:(TPU|GPU):(\d+)")
_TENSORFLOW_OP = re.compile(r"([\w./>-]+):(\w+)")
# Ops that only hold others, or wait for them.
_NOT_WORK = re.compile(
    r"\w*PartitionedCall|(Stateless)?(While|If|Case)|__\w+|_Xla\w+|Xla(Launch|Run)\w*|RemoteCall|"
    r"_(Host)?(Send|Recv)|\w*Iterator\w*|\w*PyFunc\w*|\w+Dataset(V\d)?"
)
_WAITS = re.compile(r"input|IteratorGetNext(AsOptional)?Op::DoCompute")
_COMPILING = re.compile(r"lower_sharding_computation|backend_compile\w*")
_SAME_BURST_SECONDS = 20e-6


class _Plane:
    """One device's or host's part of a trace, with its names looked up."""

    def __init__(self, proto: Any, origin_ns: int) -> None:
        self.proto, self._origin_ns = proto, origin_ns
        self.kinds = {entry.key: entry.value for entry in proto.event_metadata}
        self.names = {key: kind.name for key, kind in self.kinds.items()}
        self._stat_names = {entry.key: entry.value.name for entry in proto.stat_metadata}

    def stats(self, holder: Any) -> dict[str, Any]:
        names = self._stat_names
        return {
            names.get(stat.metadata_id, ""): stat.int64_value
            or stat.uint64_value
            or stat.str_value
            or (stat.ref_value and names.get(stat.ref_value))
            or stat.double_value
            or stat.bytes_value
            or 0
            for stat in holder.stats
        }

    def events(self, line: Any) -> Iterator[tuple[float, float, str, Any]]:
        """Start, end, name and the event itself, in order, an outer one before those inside it."""
        zero = (line.timestamp_ns - self._origin_ns) * 1e-9
        for event in sorted(line.events, key=lambda each: (each.offset_ps, -each.duration_ps)):
            start = zero + event.offset_ps * 1e-12
            end = start + max(0, event.duration_ps) * 1e-12
            yield start, end, self.names[event.metadata_id], event


def read_trace(serialized: bytes) -> Trace:
    """Raises protobuf's DecodeError, or a LookupError or ValueError, if it is not a sound trace."""
    space = message("XSpace").FromString(serialized)
    if not any(plane.name for plane in space.planes):
        raise ValueError("It has no host and no device in it")
    times = (line.timestamp_ns for plane in space.planes for line in plane.lines if line.events)
    origin_ns = min(times, default=0)
    reader = _Reader([_Plane(plane, origin_ns) for plane in space.planes])
    reader.trace.warnings += [*space.errors, *space.warnings]
    return reader.read()


class _Reader:
    def __init__(self, planes: list[_Plane]) -> None:
        self.trace, self._planes = Trace(), planes
        self._sites: dict[object, Site] = {}
        self._programs: dict[int, Program] = {}
        self._stored: dict[int, tuple[_Plane, Any]] = {}
        for plane in planes:
            if plane.proto.name == "/host:metadata":
                for kind in plane.kinds.values():
                    if found := re.search(r"\((\d+)\)$", kind.name):
                        self._stored[int(found[1])] = plane, kind

    def read(self) -> Trace:
        trace = self.trace
        for plane in self._planes:
            if found := _DEVICE.fullmatch(plane.proto.name):
                self._read_device(plane, found[1], int(found[2]))
        on_cpu = not any(device.events for device in trace.devices)
        if on_cpu:
            trace.accelerator, trace.chip, trace.devices = "cpu", None, []
            trace.peak_flops = trace.peak_bytes_per_second = None
        for plane in self._planes:
            if plane.proto.name.startswith("/host:") and plane.proto.lines:
                self._read_host(plane)
                if on_cpu:
                    self._read_cpu_ops(plane)
        trace.markers.sort()
        plans = [program.planned_bytes() for program in self._programs.values()]
        trace.planned_bytes = max(plans, key=lambda plan: sum(plan.values()), default={})
        return trace

    def _xla_site(self, name: str, stats: dict[str, Any]) -> Site:
        number = int(stats.get("program_id", -1)) % 2**64
        if (key := (number, name)) not in self._sites:
            opcode = str(stats.get("hlo_category") or re.sub(r"[.\d]+$", "", name))
            site = self._sites[key] = Site(name, kind_of(opcode), key)
            if number not in self._programs and number in self._stored:
                plane, kind = self._stored[number]
                self._programs[number] = Program(plane.stats(kind).get("Hlo Proto") or b"")
            if number in self._programs:
                self._programs[number].explain(site)
            _take_stated(site, stats)
        return self._sites[key]

    def _read_device(self, plane: _Plane, family: str, number: int) -> None:
        trace, about, device = self.trace, plane.stats(plane.proto), Device(f"{family} {number}")
        trace.devices.append(device)
        trace.accelerator = family.lower()
        chip = about.get("gpu_device_name") or about.get("device_type_string")
        trace.chip = str(chip) if chip else trace.chip
        trace.peak_flops = float(about.get("peak_teraflops_per_second", 0)) * 1e12 or None
        bandwidth = float(about.get("peak_hbm_bw_gigabytes_per_second", 0)) * 1e9
        trace.peak_bytes_per_second = bandwidth or float(about.get("memory_bandwidth", 0)) or None
        if about.get("dropped_traces") or "Trace Buffers Dropped" in plane.names.values():
            trace.warnings.append(f"{device.name} dropped events. Capture fewer steps.")
        for line in plane.proto.lines:
            if line.name == "Steps":
                device.markers = [Marker(start, end) for start, end, _, _ in plane.events(line)]
            elif family == "TPU" and line.name == "XLA Ops":
                device.events += self._tpu_ops(plane, line)
            elif family == "GPU" and line.name.startswith("Stream"):
                device.events += self._kernels(plane, line)

    def _tpu_ops(self, plane: _Plane, line: Any) -> Iterator[Event]:
        sites: dict[int, Site] = {}
        for start, end, text, event in plane.events(line):
            if (key := event.metadata_id) not in sites:
                name = plane.kinds[key].display_name or text.partition(" = ")[0].lstrip("%")
                sites[key] = self._xla_site(name, plane.stats(plane.kinds[key]))
            yield Event(start, end, sites[key])

    def _kernels(self, plane: _Plane, line: Any) -> list[Event]:
        events: list[Event] = []
        first_kernel = None
        for start, end, kernel, event in plane.events(line):
            stats = plane.stats(event)
            if name := str(stats.get("hlo_op") or ""):
                # Inside a CUDA graph, only the kernel's own name tells which fusion it is.
                site = self._xla_site(kernel if name.startswith("command_buffer") else name, stats)
                if events and events[-1].site is site and kernel != first_kernel:
                    events[-1] = Event(events[-1].start, end, site)  # One op, of several kernels.
                    continue
            else:
                path = str(stats.get("tf_op") or stats.get("level 0") or "").partition(":")[0]
                if (key := (kernel, path)) not in self._sites:
                    short = re.sub(r"^void |[<(].*", "", kernel).rpartition("::")[2] or kernel
                    self._sites[key] = Site(short, kind_of(short), kernel, path, layer_of(path))
                site = self._sites[key]
            first_kernel = kernel
            events.append(Event(start, end, site))
        return events

    def _read_host(self, plane: _Plane) -> None:
        trace, plain = self.trace, set[str]()
        for line in plane.proto.lines:
            call = (0.0, -1.0, "")
            for start, end, name, event in plane.events(line):
                if name in plain:
                    continue
                if name.startswith("PjitFunction("):
                    call = call if end <= call[1] else (start, end, name)
                elif _COMPILING.fullmatch(name):
                    if end <= call[1]:
                        trace.compilations.add(call)
                elif _WAITS.fullmatch(name):
                    trace.waits.append((start, end))
                elif name.startswith("EagerLocalExecute: __"):
                    trace.functions.add(name.partition(": ")[2])
                elif not self._take_annotated(start, end, name, plane.stats(event)):
                    plain.add(name)

    def _take_annotated(self, start: float, end: float, name: str, stats: dict[str, Any]) -> bool:
        trace = self.trace
        if "step_num" in stats:
            trace.markers.append(Marker(start, end, max(1, int(stats.get(STEPS_STAT, 1)))))
            trace.captured |= STEPS_STAT in stats
        elif "tf_function_call" in stats:
            if str(stats["tf_function_call"]).startswith("traced"):
                trace.compilations.add((start, end, name))
        elif "bytes_allocated" in stats:
            allocator = str(stats.get("allocator_name") or stats.get("index_on_host", 0))
            used = int(stats["bytes_allocated"]) + int(stats.get("bytes_reserved", 0))
            if trace.accelerator == "cpu" or not re.search("host|cpu", allocator, re.IGNORECASE):
                free = int(stats.get("bytes_available", 0))
                trace.allocations.setdefault(allocator, []).append((start, used, free))
        else:
            return False
        return True

    def _read_cpu_ops(self, plane: _Plane) -> None:
        """On a CPU, ops are among the host's events, on whichever thread was free."""
        started: list[tuple[int, object, Event]] = []
        finished: dict[object, float] = {}
        plain = set[str]()
        for line in plane.proto.lines:
            if line.name.startswith("tf_data"):
                continue
            burst_start = burst_end = -1.0
            for start, end, name, event in plane.events(line):
                if name in plain:
                    continue
                stats = plane.stats(event)
                site = self._xla_site(name, stats) if "hlo_op" in stats else None
                if site is None and not name.startswith("end: "):
                    if (site := self._tensorflow_site(name)) is None:
                        plain.add(name)
                        continue
                elif site is not None and site.kind == "loop":
                    continue
                # An op that a thread pool shares is marked at its launch, and again once the
                # thread that finished it has run the ops that waited for it. Those are a burst.
                burst_start = start if start > burst_end + _SAME_BURST_SECONDS else burst_start
                burst_end = max(burst_end, end)
                if site is None:
                    finished[stats.get("_c", -1)] = burst_start
                else:
                    ordinal = int(stats.get("device_ordinal", 0))
                    started.append((ordinal, stats.get("_p"), Event(start, end, site)))
        devices: dict[int, Device] = {}
        for ordinal, link, (start, end, op) in started:
            if ordinal not in devices:
                devices[ordinal] = Device(f"CPU {ordinal}")
            devices[ordinal].events.append(Event(start, max(end, finished.get(link, end)), op))
        self.trace.devices += [devices[ordinal] for ordinal in sorted(devices)]

    def _tensorflow_site(self, name: str) -> Site | None:
        if name not in self._sites:
            if not (found := _TENSORFLOW_OP.fullmatch(name)) or _NOT_WORK.fullmatch(found[2]):
                return None
            path, operation = found.groups()
            self._sites[name] = Site(operation, kind_of(operation), name, path, layer_of(path))
        return self._sites[name]


def _take_stated(site: Site, stats: dict[str, Any]) -> None:
    """A TPU's trace has the compiler's own figures, which beat those counted here."""
    if stats.get("flops") or stats.get("bytes_accessed"):
        stated = float(stats.get("model_flops") or stats.get("flops", 0))
        opaque = site.flops is None and "custom" in str(stats.get("hlo_category"))
        site.flops = None if opaque and not stated else stated
        site.bytes_accessed = float(stats.get("bytes_accessed", 0)) or site.bytes_accessed
    if not site.path and (path := str(stats.get("tf_op") or "").partition(":")[0]):
        site.path, site.layer = path, layer_of(path)
    if site.source is None and (found := re.fullmatch(r"(.+):(\d+)", str(stats.get("source")))):
        site.source = found[1], int(found[2])
