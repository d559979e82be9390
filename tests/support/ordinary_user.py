"""Run a command as an ordinary user: `python ordinary_user.py allowed|forbidden COMMAND...`.

The user is this one under another id, in a user namespace, and so can read the same files but has no privilege. With
`forbidden`, it cannot make a namespace of its own, as under Docker's default profile.
"""

import ctypes
import os
import sys
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
ID = 1234


def command(namespaces, *words):
    return [sys.executable, __file__, namespaces, *map(str, words)]


def main():
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(_CLONE_NEWUSER) == 0:  # If not, this machine forbids them already.
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{ID} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{ID} {group} 1")
        if sys.argv[1] == "forbidden":
            for kind in ("user", "mnt"):
                Path(f"/proc/sys/user/max_{kind}_namespaces").write_text("0")
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
