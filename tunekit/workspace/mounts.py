"""The system calls that make and enter a mount namespace. This file also runs as a script, so it imports little.

`python mounts.py hold [USER_NAMESPACE]` reads a list of mounts, makes them in a new namespace, and keeps that alive
until its input ends. `python mounts.py run HOLDER DIRECTORY COMMAND...` runs a command in that namespace.

Root gets a mount namespace alone. Any other user gets it inside a user namespace, in which they keep their own id.
"""

import ctypes
import errno
import marshal
import os
import sys

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_CAPABILITY_VERSION = 0x20080522


def enter(holder: int) -> None:
    """Join the holder's namespace. This process must have a single thread, and loses its working directory."""
    _use_capabilities(True)  # A fork of a process that has entered an earlier sandbox needs them again.
    if not os.path.samefile("/proc/self/ns/user", f"/proc/{holder}/ns/user"):
        _set_namespace(f"/proc/{holder}/ns/user")
    if not os.path.samefile("/proc/self/ns/mnt", f"/proc/{holder}/ns/mnt"):
        _set_namespace(f"/proc/{holder}/ns/mnt")
    _use_capabilities(os.geteuid() == 0)


def _set_namespace(path: str) -> None:
    """Move this process into the namespace that a file in `/proc/<pid>/ns` stands for."""
    with open(path, "rb") as namespace:
        _call("setns", namespace.fileno(), 0)


def _use_capabilities(are_used: bool) -> None:
    """Switch on all the capabilities that this process is permitted, or switch them all off.

    Joining a namespace needs them. Afterwards they would let training code write to a read-only file.
    """
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    for effective in (0, 3):  # Each is followed by the permitted ones, and then by the inheritable ones.
        sets[effective] = sets[effective + 1] if are_used else 0
    _call("capset", header, sets)


def _make_namespace(user_namespace: int | None) -> None:
    """Move this process into a new mount namespace, inside the user namespace of this descriptor if one is given."""
    if user_namespace is not None:
        _call("setns", user_namespace, 0)
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _make_namespace_without_privileges()
    # Later mounts of the machine still arrive here, and none of ours gets out.
    _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)


def _make_namespace_without_privileges() -> None:
    """Make the mount namespace inside a new user namespace, in which the user keeps their own ids."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in settings.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def _mount(source: str, target: str, work_folder: str | None) -> None:
    """Mount `source` at `target`: as an overlay if there is a work folder, and otherwise as a bind mount.

    The overlay's upper layer is the target itself, so what the trial writes lands in its sandbox.
    """
    if work_folder is None:
        _call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None)
        return
    # The folders are named by descriptors, as the options cannot hold every character of a path.
    descriptors = [os.open(folder, os.O_PATH) for folder in (source, target, work_folder)]
    layers = "lowerdir={},upperdir={},workdir={}".format(*(f"/proc/self/fd/{number}" for number in descriptors))
    # Without `volatile`, taking an overlay away waits until the whole disk is synced.
    _call("mount", b"overlay", os.fsencode(target), b"overlay", 0, f"{layers},userxattr,volatile".encode())
    for descriptor in descriptors:
        os.close(descriptor)


def _call(name: str, *arguments: object) -> None:
    """Call a function of the C library, and raise an `OSError` that names it if it fails."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    if function(*arguments) == 0:
        return
    number = ctypes.get_errno()
    if name == "unshare" and number == errno.ENOSPC:  # The usual text for this would speak of a full disk.
        raise OSError(number, f"{name}: the limit on namespaces is reached")
    raise OSError(number, f"{name}: {os.strerror(number)}")


def _hold(user_namespace: int | None) -> None:
    """Make a namespace with the mounts that standard input lists, and keep it alive until that input ends.

    The supervisor is answered with "ready", or with the reason for a failure.
    """
    try:
        _make_namespace(user_namespace)
        for mount in marshal.load(sys.stdin.buffer):
            _mount(*mount)
    except OSError as error:
        sys.exit(error.strerror)
    except EOFError:
        return  # The supervisor has died.
    os.write(1, b"ready")
    sys.stdin.buffer.read()


if __name__ == "__main__":
    if sys.argv[1] == "hold":
        _hold(int(sys.argv[2]) if sys.argv[2:] else None)
    else:
        holder, directory, *command = sys.argv[2:]
        enter(int(holder))
        os.chdir(directory)
        os.execvp(command[0], command)
