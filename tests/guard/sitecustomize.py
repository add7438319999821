"""Refuses every Python socket but loopback ones. On PYTHONPATH, so child processes load it too.

While TPUKIT_TEST_DOWNLOADS is set (see tests/downloads.py), HTTPS to the model hub passes too.
"""

import ipaddress
import os
import socket
import sys

HUB_DOMAINS = ("huggingface.co", "hf.co")  # Large files come from hosts under the second.
hub_addresses = set()
resolve = socket.getaddrinfo


def is_local(host):
    if host in ("", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_hub(host):
    return any(host == domain or host.endswith(f".{domain}") for domain in HUB_DOMAINS)


def as_text(host):
    return host.decode() if isinstance(host, bytes) else host or ""


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = as_text(arguments[1][0])
        download = event == "socket.connect" and host in hub_addresses and arguments[1][1] == 443
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = as_text(arguments[0])
        download = is_hub(host)
    else:
        return
    if not is_local(host) and not (download and os.environ.get("TPUKIT_TEST_DOWNLOADS")):
        raise RuntimeError(f"The test suite stays on loopback, and {host!r} is not.")


def getaddrinfo(host, *arguments, **options):
    """A connection's audit event has only an address, so note which ones are the hub's."""
    found = resolve(host, *arguments, **options)
    if is_hub(as_text(host)):
        hub_addresses.update(entry[4][0] for entry in found)
    return found


socket.getaddrinfo = getaddrinfo
sys.addaudithook(guard)
