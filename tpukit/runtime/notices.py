"""Learning that the machine is about to go: SIGTERM, and Google Cloud's notices."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from tpukit.runtime.host import this_host
from tpukit.runtime.metadata import read_metadata
from tpukit.runtime.platforms import ON_GOOGLE_CLOUD
from tpukit.runtime.records import Environment

POLL_SECONDS = 2.0
_NOTICES = {
    ("preempted", "TRUE"): "Google Cloud is preempting this machine",
    ("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE"): (
        "Google Cloud will stop this machine for maintenance"
    ),
}
_listeners: list["Notices"] = []
_previous: list[Any] = []


def has_metadata_server(found: Environment) -> bool:
    """Only a Google Cloud machine with an accelerator is asked."""
    return found.accelerator != "cpu" and found.platform in ON_GOOGLE_CLOUD


def is_preemptible(found: Environment) -> bool:
    with suppress(OSError):
        if has_metadata_server(found):
            keys = ["scheduling/preemptible"]
            return "TRUE" in read_metadata(this_host(), keys, seconds=1).values()
    return False


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    for listener in _listeners:
        listener.reason = listener.reason or "SIGTERM came"
    if not _listeners:  # The last run ended in a thread, which cannot give the signal back.
        signal.signal(signal.SIGTERM, _previous.pop())
        signal.raise_signal(signal.SIGTERM)


def _forget_in_child() -> None:
    """A forked child, such as a data loader's worker, must still end at SIGTERM."""
    _listeners.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, _previous.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class Notices:
    """Listens from its making until `close`. It only notes: the loop acts between steps."""

    def __init__(self, found: Environment) -> None:
        self.reason: str | None = None
        self._closed = threading.Event()
        _listeners.append(self)
        if _in_main_thread() and signal.getsignal(signal.SIGTERM) is not _on_sigterm:
            _previous[:] = [signal.signal(signal.SIGTERM, _on_sigterm) or signal.SIG_DFL]
        if has_metadata_server(found):
            threading.Thread(target=self._poll, name="tpukit-notices", daemon=True).start()

    def _poll(self) -> None:
        while self.reason is None and not self._closed.is_set():
            with suppress(OSError):  # It is asked again, and the timer still saves.
                values = read_metadata(this_host(), [key for key, _ in _NOTICES], seconds=5)
                for notice in _NOTICES.keys() & values.items():
                    self.reason = _NOTICES[notice]
            self._closed.wait(POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        _listeners.remove(self)
        if not _listeners and _in_main_thread() and signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, _previous.pop())
