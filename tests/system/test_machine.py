import pytest

from tunekit.system import machine
from tunekit.system.clock import WatchClock

V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/memory.events": "oom 3\noom_kill 2\n",
    "sys/fs/cgroup/pod/memory.max": "900000000",
    "sys/fs/cgroup/pod/memory.current": "700000000",
    "sys/fs/cgroup/pod/memory.stat": "anon 1\ninactive_file 100000000\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/box\n3:cpu,cpuacct:/docker/box\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "900000000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700000000",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 5\ntotal_inactive_file 100000000\n",
    "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 2\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_cgroup_limits_are_honoured(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert machine.memory(tmp_path) == machine.MachineMemory(total=900_000_000, free=300_000_000)
    assert machine.cpus(tmp_path) == 1
    assert machine.oom_kills(tmp_path) == 2


def test_a_watcher_counts_neither_its_own_absence_nor_a_pause():
    clock = WatchClock(iter([0, 1, 5000, 5001, 5002, 5002.5]).__next__, longest_gap=2)

    assert (clock.now(), clock.now()) == (1, 3)
    with clock.paused():
        pass
    assert clock.now() == 4.5
