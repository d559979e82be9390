"""Find the processes of a running search. Only descendants of its command are ever returned."""

import re
from contextlib import suppress

import psutil

from tunekit.store.live import LIVE
from tunekit.system import processes

_MARKS = {
    "driver": "tunekit.ray_backend.driver",
    "sync": "tunekit.tracking.worker",
    "supervisor": "ray::(SupervisorActor|ResourceTrainable)",  # Ray renames it for each call.
    "worker": "ray::(IDLE|SupervisorActor|ResourceTrainable)",
    "gcs_server": "/gcs_server",
    "raylet": "/raylet/raylet",
}


def family(command):
    """The command first, then all that it has started."""
    root = processes.find(command.pid) if command.poll() is None else None
    return [root, *filter(processes.is_alive, processes.descendants(root))] if root else []


def find_part(project, command, part):
    members = family(command)
    if part == "command":
        return members[:1]
    if part == "trial":
        pids = [vitals.pids[0] for vitals in LIVE.read(project.folder.live).trials.values() if vitals.pids]
        return [member for member in members if member.pid in pids]
    found = []
    for member in members:
        with suppress(psutil.NoSuchProcess):
            if part == "driver" and member.ppid() != command.pid:
                continue  # Its forks have the same command line.
            words = member.cmdline()
            # Python runs tunekit's helpers as `python -P -c CODE`.
            if any(re.search(_MARKS[part], word) for word in words[:1] + (words[3:4] if "-c" in words else [])):
                found.append(member)
    return found
