"""Loaded by the tests and by every Python process that they start: nothing may reach beyond this machine."""

import ipaddress
import re
import sys
from pathlib import Path


def _is_here(host):
    # A test cluster's hosts are network namespaces on a bridge with no way out.
    if re.fullmatch(r"10\.77\.0\.\d+|n\d+|head", str(host)) and Path("/run/in-slurm-cluster").exists():
        return True
    if host in (None, "", "localhost", b"localhost"):
        return True
    try:
        return ipaddress.ip_address(host.decode() if isinstance(host, bytes) else host).is_loopback
    except ValueError:
        return False


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not _is_here(host):
        raise RuntimeError(f"tests may only use loopback, not {host!r}")


sys.addaudithook(refuse_other_hosts)
