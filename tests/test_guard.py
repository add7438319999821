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
