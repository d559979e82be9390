"""Run MLflow's own web server on loopback, for `tunekit ui`.

A helper process stands between the command and the server. It kills the server and all its workers when the command
ends, even if the command was killed.
"""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.secrets import masked_uri
from tunekit.system import processes
from tunekit.system.clock import wait_until

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
_ANY_PORT = 0
_START_SECONDS = 120.0


@contextmanager
def serving(uri: str, port: int | None) -> Iterator[tuple[str, processes.Helper]]:
    """Serve the store while the block runs. Yield the server's address and its helper process, once it answers."""
    port = _free_port(port)
    env = {
        "MLFLOW_BACKEND_STORE_URI": uri,  # As an argument, other users could read the password in it.
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It would start a dozen processes that a viewer never needs.
    }
    with tempfile.TemporaryFile() as log:
        helper = processes.Helper(__name__, str(port), log=log, env=env)
        try:
            _wait_until_it_answers(helper, port, log)
            yield f"http://{_HOST}:{port}", helper
        finally:
            helper.dismiss()


def _free_port(wanted: int | None) -> int:
    """Return the wanted port if it is free. Without a wish, return MLflow's usual port, or else any free one."""
    candidates = [wanted] if wanted else [_USUAL_PORT, _ANY_PORT]
    for port in candidates:
        with suppress(OSError), socket.create_server((_HOST, port)) as probe:
            _, bound_port = probe.getsockname()
            return int(bound_port)
    raise refusal(f"port {wanted} is taken or not allowed", "choose another, or leave out --port")


def _wait_until_it_answers(helper: processes.Helper, port: int, log: IO[bytes]) -> None:
    """Wait for the server to start. If it dies instead, raise an error with the end of its log."""
    if not wait_until(lambda: helper.exit_code is not None or _answers(port), _START_SECONDS):
        raise TunekitError(f"MLflow's server did not answer within {_START_SECONDS:.0f} s")
    if helper.exit_code is not None:
        log.seek(0)
        end_of_the_log = log.read().decode(errors="replace")[-1500:]
        raise TunekitError(f"MLflow's server failed:\n{masked_uri(end_of_the_log)}")


def _answers(port: int) -> bool:
    """Tell whether MLflow's server is ready, so that the user is not given a link that fails."""
    with suppress(OSError), closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def main() -> None:
    """Run the helper process: start the server, and kill all that is left of it once it or the command has ended."""
    owner = processes.wire_to_parent()
    processes.adopt_orphans()
    with tempfile.TemporaryDirectory() as scratch:
        _register_the_app(Path(scratch))
        server = _start_the_server(port=sys.argv[2], scratch=scratch)
        while not owner.closed and server.poll() is None:
            owner.drain(0.5)
        processes.kill_descendants()
    os._exit(1)


def _register_the_app(folder: Path) -> None:
    """Write a package's metadata whose entry point is `web_app.py`.

    MLflow finds an app only by an entry point, and this one is there however tunekit was installed.
    """
    metadata = folder / "tunekit_ui-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tunekit-ui\n")
    (metadata / "entry_points.txt").write_text("[mlflow.app]\ntunekit = tunekit.tracking.web_app:create_app\n")


def _start_the_server(port: str, scratch: str) -> subprocess.Popen[bytes]:
    """Start `mlflow server` in the scratch folder, with the app's metadata and tunekit itself on its path."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", port, "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", scratch, "--app-name", "tunekit"]
    folder_with_tunekit = str(Path(__file__).parents[2])
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), scratch, folder_with_tunekit]))
    return subprocess.Popen(command, cwd=scratch, env=os.environ | {"PYTHONPATH": paths})
