"""A webhook that redirects either gets the message, or is named in an error."""

import http.server
import json
import threading

import pytest

from tunekit.runner.webhooks import post


@pytest.fixture
def hook():
    """A path such as `/301?/new` redirects, and any other takes the message."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            code, _, location = self.path[1:].partition("?")
            if not location:
                received.append(body)
            self.send_response(int(code) if location else 200)
            self.send_header("Location", location)
            self.end_headers()

        do_GET = do_POST = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_the_message_follows_a_redirect(hook, code):
    url, received = hook

    post(f"{url}/{code}?/new", {"text": "done"}, 30)

    assert list(map(json.loads, received)) == [{"text": "done"}]


def test_the_message_is_not_sent_on_to_another_host(hook):
    url, received = hook

    with pytest.raises(OSError, match="redirects to http://localhost"):
        post(f"{url}/301?{url.replace('127.0.0.1', 'localhost')}/new", {"text": "done"}, 30)
    assert received == []


def test_being_sent_to_another_page_does_not_count_as_a_delivery(hook):
    url, received = hook

    with pytest.raises(OSError, match="may not have taken the message"):
        post(f"{url}/303?/login", {"text": "done"}, 30)
    assert received == []
