"""The events and statistics of a trace, which names them by number."""

from collections.abc import Container, Iterator
from typing import Any


class Plane:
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

    def events(
        self, line: Any, skipping: Container[str] = ()
    ) -> Iterator[tuple[float, float, str, Any]]:
        """Start, end, name and the event itself, in order, outer events before inner."""
        zero = (line.timestamp_ns - self._origin_ns) * 1e-9
        for event in sorted(line.events, key=lambda each: (each.offset_ps, -each.duration_ps)):
            if (name := self.names[event.metadata_id]) in skipping:
                continue
            start = zero + event.offset_ps * 1e-12
            end = start + max(0, event.duration_ps) * 1e-12
            yield start, end, name, event
