"""MLflow's own web server, on loopback, as a child that ends when its owner does."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.secrets import masked_uri
from tunekit.system import processes
from tunekit.system.clock import wait_until

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
_START_SECONDS = 120.0


@contextmanager
def serving(uri: str, port: int | None) -> Iterator[tuple[str, processes.Helper]]:
    """Yields the server's address once it answers."""
    port = _free_port(port)
    env = {
        "MLFLOW_BACKEND_STORE_URI": uri,  # Not an argument, where other users could read its password.
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It would start a dozen processes that a viewer never needs.
    }
    with tempfile.TemporaryFile() as log:
        helper = processes.Helper(__name__, str(port), log=log, env=env)
        try:
            if not wait_until(lambda: helper.exit_code is not None or _answers(port), _START_SECONDS):
                raise TunekitError(f"MLflow's server did not answer within {_START_SECONDS:.0f} s")
            if helper.exit_code is not None:
                log.seek(0)
                raise TunekitError(
                    f"MLflow's server failed:\n{masked_uri(log.read().decode(errors='replace')[-1500:])}"
                )
            yield f"http://{_HOST}:{port}", helper
        finally:
            helper.dismiss()


def main() -> None:
    owner = processes.wire_to_parent()
    processes.adopt_orphans()
    options = ["--host", _HOST, "--port", sys.argv[2], "--workers", "1", "--no-serve-artifacts"]
    with tempfile.TemporaryDirectory() as unused:
        # MLflow finds an app only by an entry point. This one is there however tunekit was installed.
        (package := Path(unused, "tunekit_ui-0.dist-info")).mkdir()
        (package / "METADATA").write_text("Name: tunekit-ui\n")
        (package / "entry_points.txt").write_text("[mlflow.app]\ntunekit = tunekit.tracking.web_app:create_app\n")
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), unused, str(Path(__file__).parents[2])]))
        options += ["--default-artifact-root", unused, "--app-name", "tunekit"]
        command = [sys.executable, "-P", "-m", "mlflow", "server", *options]
        server = subprocess.Popen(command, cwd=unused, env=os.environ | {"PYTHONPATH": paths})
        while not owner.closed and server.poll() is None:
            owner.drain(0.5)
        processes.kill_descendants()
    os._exit(1)


def _free_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else [_USUAL_PORT, 0]:
        with suppress(OSError), socket.create_server((_HOST, port)) as placeholder:
            return int(placeholder.getsockname()[1])
    raise refusal(f"port {wanted} is taken or not allowed", "choose another, or leave out --port")


def _answers(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
