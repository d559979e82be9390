"""Each chat service gets a request that it takes. The stand-ins enforce the rules that the services document."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tunekit.experiment.settings import Notify
from tunekit.model.events import SearchEnded, SearchStarted
from tunekit.model.search_record import SearchRecord
from tunekit.runner.notifier import Notifier
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView


def slack(body, headers):
    assert "<!channel>" not in body["text"]
    return body["text"]


def discord(body, headers):
    assert not headers["User-Agent"].startswith("Python-urllib")
    assert len(body["content"]) <= 2000
    assert body["allowed_mentions"] == {"parse": []}
    return body["content"]


def google_chat(body, headers):
    assert body.keys() <= {"text", "cardsV2", "thread"}
    assert "<users/all>" not in body["text"]
    assert len(json.dumps(body)) <= 32_000
    return body["text"]


def teams(body, headers):
    [attachment] = body["attachments"]
    assert (body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert attachment["content"]["type"] == "AdaptiveCard"
    assert len(json.dumps(attachment)) <= 28_000
    return attachment["content"]["body"][0]["inlines"][0]["text"]


SERVICES = {
    "/services/T0/B0/key": slack,
    "/api/webhooks/1/key": discord,
    "/v1/spaces/A/messages?key=k&token=t": google_chat,
    "/powerautomate/automations/direct/workflows/1/triggers/manual/paths/invoke?sig=s": teams,
}


@pytest.mark.parametrize("path", SERVICES)
def test_the_service_takes_a_long_message_and_mentions_nobody(tmp_path, path):
    shown, warnings = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"].startswith("application/json")
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            shown.append(SERVICES[self.path](body, self.headers))
            self.send_response(204)
            self.end_headers()

    record = SearchRecord()
    record.apply(SearchStarted({"name": "night", "metric": "loss", "mode": "min", "epochs": 1}))
    record.apply(SearchEnded("aborted", "same_failure", "<!channel> <users/all> @everyone " + "x" * 40_000))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        notifier = Notifier(Notify(url=f"http://127.0.0.1:{server.server_port}{path}"), tmp_path, warnings.append)
        notifier.finish(SearchView.of(SearchFolder(tmp_path), record))
        server.shutdown()

    assert warnings == []
    assert shown[0].startswith("search night was aborted")
