"""Preparing items ahead of their use, in a thread."""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


def prefetch(items: Iterable[T], *, depth: int = 2) -> Generator[T, None, None]:
    """The same items, up to `depth` of them made early. An error arrives where it happened."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            iterator = iter(items)
            while room.acquire() and not closed.is_set():
                ready.put((item := next(iterator, _END), None))
                if item is _END:
                    return
        except BaseException as error:
            ready.put((None, error))

    thread = threading.Thread(target=produce, name="tpukit-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
        thread.join(timeout=1)  # A loader that is stuck must not hold up an interrupt.
        while not ready.empty():
            ready.get()
