"""Measure the traffic of processes' own TCP sockets, which their I/O counters leave out. Only Linux tells it."""

import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

# These come from sock_diag(7), <linux/inet_diag.h> and <linux/tcp.h>.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP = 4, 20, 0x301
_INET_DIAG_INFO, _ESTABLISHED = 2, 1 << 1
_HEADER, _REQUEST = struct.Struct("=IHHII"), struct.Struct("=BBBxI48x")
_INODE, _ATTRIBUTE, _ACKED_AND_RECEIVED = struct.Struct("=68xI"), struct.Struct("=HH"), struct.Struct("=120xQQ")


def traffic(pids: Iterable[int]) -> dict[int, int]:
    """Return the bytes that each open connection of these processes has sent and received, by its inode.

    The watchdog takes traffic for a sign of life, so that a trial which is downloading does not count as hung.
    """
    if sys.platform != "linux":
        return {}
    own = set()
    for pid in pids:
        with suppress(OSError):  # The process has just gone.
            own |= {_target(entry.path) for entry in os.scandir(f"/proc/{pid}/fd")}
    try:
        sockets = [*_connections(socket.AF_INET), *_connections(socket.AF_INET6)]
    except OSError:
        return {}  # Some sandboxes have no sock_diag.
    return {inode: count for inode, count in sockets if f"socket:[{inode}]" in own}


def _target(link: str) -> str:
    """Return what a descriptor's link in `/proc` names, such as `socket:[123]`, or "" if it has been closed."""
    try:
        return os.readlink(link)
    except FileNotFoundError:
        return ""


def _connections(family: int) -> Iterator[tuple[int, int]]:
    """Ask the kernel for all established TCP connections of a family, and yield the inode and traffic of each."""
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1.0)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return  # The list has ended.
                message = data[_HEADER.size : length]
                data = data[_aligned(length) :]
                [inode] = _INODE.unpack_from(message)
                yield inode, _bytes_in(message[_INODE.size :])


def _bytes_in(attributes: bytes) -> int:
    """Return the bytes that a connection has sent and received, from the `tcp_info` among its attributes."""
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _ACKED_AND_RECEIVED.size:
            return int(sum(_ACKED_AND_RECEIVED.unpack_from(attributes, _ATTRIBUTE.size)))
        attributes = attributes[_aligned(length) :]
    return 0


def _aligned(length: int) -> int:
    """Round up to a multiple of 4, which is where the next netlink message or attribute begins."""
    return (length + 3) & ~3
