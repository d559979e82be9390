"""Record and block every attempt of a Python process to reach beyond loopback."""

import os

_SITECUSTOMIZE = """
import ipaddress, os, sys

def note(name, line):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        file.write(f"{line}\\n")

def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", os.uname().nodename)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback or host.startswith(NETWORKS)

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        note("attempts", f"{event} {host} by {' '.join(sys.orig_argv)[:200]!r}")
        raise PermissionError(f"{host} is beyond loopback")

sys.addaudithook(guard)
note("guarded", repr(" ".join(sys.orig_argv)))
"""


class NetworkGuard:
    def __init__(self, folder, *networks):
        """Addresses that begin with one of `networks` are allowed too."""
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(f"NETWORKS = {networks!r}{_SITECUSTOMIZE}")
        (folder / "attempts").touch()
        self._folder = folder

    def environment(self, **variables):
        paths = filter(None, [str(self._folder), os.environ.get("PYTHONPATH")])
        return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}

    def attempts(self):
        return (self._folder / "attempts").read_text().splitlines()

    def guarded_commands(self):
        return (self._folder / "guarded").read_text()
