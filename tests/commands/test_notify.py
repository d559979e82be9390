"""What a receiver is told, and that it cannot harm the search."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytestmark = pytest.mark.ray


@pytest.fixture
def receiver():
    """It keeps what it gets, and answers with an error."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.told.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.told = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_first_incident_of_a_cause_and_the_abort_are_posted_without_secrets(project, receiver, warm_server):
    code = "def train(config):\n    raise ValueError(f'refused {config[\"api_token\"]}')\n"
    url = f"http://127.0.0.1:{receiver.server_port}/hooks/private-path"
    space = {"x": {"uniform": [0, 1]}, "api_token": "private-token"}
    project.write(code, space=space, trials=20, mlflow=False, notify={"url": url}, watchdog={"retries": 0})

    done = project.search(expect=1)

    assert [(each["event"], each.get("cause")) for each in receiver.told] == [("incident", "exception"), ("end", None)]
    assert "aborted" in receiver.told[-1]["text"]
    assert "private" not in json.dumps(receiver.told)
    assert (done.stdout + done.stderr).count("was not delivered") == 1
    assert "private-path" not in done.stdout + done.stderr + (project.folder.path / "journal.jsonl").read_text()
