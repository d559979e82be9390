"""The forker of Ray's workers, started as the raylet starts it."""

import shutil
import signal
import subprocess
import sys

import pytest

from tunekit.ray_backend.ray_private import WORKER_SCRIPT
from tunekit.system.files import make_scratch

DRIVER = """
import io, subprocess, sys
from pathlib import Path
from tunekit.ray_backend.worker_fork import start_worker_forker

stub = start_worker_forker(Path(sys.argv[1]), io.BytesIO())
for signal in sys.argv[3:]:
    subprocess.run([*stub, sys.executable, sys.argv[2], signal], check=True, timeout=90)
"""
WORKER = """
import os, sys

print("forked" if "tunekit" in sys.modules else "started anew", flush=True)
os.kill(os.getpid(), int(sys.argv[1]))
print("went on", flush=True)
"""


@pytest.mark.slow
def test_a_frozen_worker_is_ended_though_tune_has_no_handle_on_it_and_the_next_one_starts(tmp_path, leftovers):
    (script := tmp_path / WORKER_SCRIPT).write_text(WORKER)
    scratch, signals = make_scratch(), [str(signal.SIGSTOP.value), "0"]
    try:
        command = [sys.executable, "-c", DRIVER, scratch, script, *signals]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=100).stdout
    finally:
        shutil.rmtree(scratch)

    assert output.splitlines() == ["forked", "forked", "went on"]
    leftovers.assert_none()
