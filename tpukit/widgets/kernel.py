"""Getting clicks to a cell that is still running. Every use of ipykernel's internals is here.

A kernel handles one message at a time, so a click normally waits for the cell. Both ways round
that touch only the chosen widgets' messages, which leaves Run All in its order.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache
from typing import Any

from IPython import get_ipython


def deliver_clicks(widgets: Iterable[Any]) -> Callable[[], None] | None:
    """Let these widgets work while a cell runs. Gives a function to call often, or None."""
    kernel = getattr(get_ipython(), "kernel", None)
    comms = [widget.comm for widget in widgets]
    if getattr(kernel, "shell_channel_thread", None) is not None:  # ipykernel 7
        if not all(hasattr(comm, "_reply_subshell_for") for comm in comms):
            return None
        try:
            subshell = _subshell(kernel)
        except (AttributeError, TimeoutError):
            return None
        for comm in comms:
            comm._reply_subshell_for = lambda data, default: subshell
        return lambda: None
    if hasattr(getattr(kernel, "msg_queue", None), "_queue"):  # ipykernel 6
        wanted = {comm.comm_id for comm in comms}
        return lambda: _take_from_queue(kernel, wanted)
    return None


@cache
def _subshell(kernel: Any) -> str:
    """A second thread that handles messages. Only the shell channel's thread may make one."""
    thread = kernel.shell_channel_thread
    create = thread.manager._create_subshell
    made: Future[str] = Future()
    thread.io_loop.add_callback(lambda: made.set_result(create()))
    return made.result(timeout=5)


def _take_from_queue(kernel: Any, wanted: set[str]) -> None:
    """Handle the waiting messages of these comms now, and leave all others in their places."""
    from zmq.constants import POLLIN

    if threading.current_thread() is not threading.main_thread():
        return  # The socket is the main thread's, which is free to read it.
    kernel.shell_stream.flush(POLLIN)
    session, queue = kernel.session, kernel.msg_queue._queue
    for entry in list(queue):
        _, dispatch, arguments = entry
        if dispatch != kernel.dispatch_shell:
            continue
        identities, frames = session.feed_identities(arguments[0], copy=False)
        # Only a peek: a message that is deserialised twice is rejected as a replay.
        if session.unpack(frames[1].bytes)["msg_type"] != "comm_msg":
            continue
        if session.unpack(frames[4].bytes).get("comm_id") not in wanted:
            continue
        queue.remove(entry)
        message = session.deserialize(frames, copy=False)
        kernel._publish_status("busy", "shell", parent=message)
        kernel.comm_manager.comm_msg(kernel.shell_stream, identities, message)
        # A slider sends no more until this.
        kernel._publish_status("idle", "shell", parent=message)
