import sys

import pytest

from tests.support import python


def test_the_guard_refuses_other_hosts_here_and_in_children():
    # Only the audit event is raised: no socket exists.
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
    with pytest.raises(RuntimeError, match="stays on loopback"):
        sys.audit("socket.getaddrinfo", "example.invalid", 80, 0, 0, 0)
    refused = python("""
        import sys
        try:
            sys.audit("socket.connect", None, ("192.0.2.1", 80))
        except RuntimeError as error:
            print(error)
    """)
    assert "stays on loopback" in refused


def test_only_a_test_that_asks_reaches_the_model_hub_and_nothing_else():
    # Audit events again, and a resolver that stands in for the real one.
    printed = python("""
        import os, socket, sys
        import sitecustomize

        sitecustomize.resolve = lambda *_: [(0, 0, 0, "", ("192.0.2.7", 443))]
        socket.getaddrinfo("huggingface.co", 443)

        def passes(*event):
            try:
                sys.audit(*event)
            except RuntimeError:
                return 0
            return 1

        names = ["huggingface.co", "cdn.hf.co", "nothf.co", "huggingface.co.example.invalid"]
        addresses = [("192.0.2.7", 443), ("192.0.2.7", 22), ("192.0.2.1", 443)]
        for os.environ["TPUKIT_TEST_DOWNLOADS"] in ("", "1"):
            print(*(passes("socket.getaddrinfo", name, 443, 0, 0, 0) for name in names), end=" ")
            print(*(passes("socket.connect", None, address) for address in addresses))
    """)
    assert printed.splitlines() == ["0 0 0 0 0 0 0", "1 1 0 0 1 0 0"]
