"""Real MLflow stores that a test can break and mend."""

import socket
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress

import psutil

from support.network_guard import NetworkGuard
from tunekit.system import processes
from tunekit.system.clock import wait_until


@contextmanager
def mlflow_server(folder, database):
    """Yields the port of a `mlflow server` on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", f"sqlite:///{database}", *options]
    environment = NetworkGuard(folder / "guard").environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    root = psutil.Process(server.pid)

    def answers():
        assert server.poll() is None, (folder / "server.log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
        return False

    try:
        assert wait_until(answers, 120), (folder / "server.log").read_text()
        yield port
    finally:
        processes.kill_all(lambda: [*processes.descendants(root), root], 10)
        server.wait(10)


class Relay:
    """Stands before a server. When `down` it refuses; when `frozen`, requests take effect but get no answer."""

    def __init__(self, server_port, fault):
        self._server_port = server_port
        self._fault = fault
        self.symptom = {"down": "Connection refused", "frozen": "timed out"}[fault]
        self._broken = False
        self._connections = []
        self._listen(0)
        self.uri = f"http://127.0.0.1:{self._port}"

    def fail(self):
        self._broken = True
        if self._fault == "down":
            self.close()

    def recover(self):
        self._broken = False
        if self._fault == "down":
            self._listen(self._port)

    def close(self):
        for connection in [self._listener, *self._connections]:
            with suppress(OSError):  # Its peer has closed it already.
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _listen(self, port):
        self._listener = socket.create_server(("127.0.0.1", port))
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def _accept(self, listener):
        with suppress(OSError):  # `close` ends the loop.
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._connections += [client, server]
                threading.Thread(target=self._pass_on, args=(client, server, False), daemon=True).start()
                threading.Thread(target=self._pass_on, args=(server, client, True), daemon=True).start()

    def _pass_on(self, source, sink, is_answer):
        with suppress(OSError):  # Either side may hang up.
            while data := source.recv(65536):
                if not (is_answer and self._broken):
                    sink.sendall(data)
            if not (is_answer and self._broken):
                sink.shutdown(socket.SHUT_WR)


class LockableDatabase:
    symptom = "database is locked"

    def __init__(self, path):
        self.uri = f"sqlite:///{path}"
        self._connection = sqlite3.connect(path, timeout=60, isolation_level=None)

    def fail(self):
        self._connection.execute("BEGIN EXCLUSIVE")

    def recover(self):
        self._connection.execute("ROLLBACK")

    def close(self):
        self._connection.close()
