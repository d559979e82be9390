"""Tell a program or a URL of a search's end, and of the first incident of each kind, without waiting."""

import html
import os
import re
import subprocess
import threading
import urllib.request
from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tunekit.analysis import wording
from tunekit.basics.secrets import masked, masked_text
from tunekit.basics.values import json_text
from tunekit.experiment.settings import Notify
from tunekit.model.events import Event, Incident
from tunekit.store.view import SearchView
from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.system.version import VERSION
from tunekit.views.summary import state_line

_SECONDS_FOR_ONE, _SECONDS_AT_THE_END = 30.0, 5.0
_LONGEST_TEXT = 2000  # Discord's limit, which is the lowest.
_HEADERS = {
    "Content-Type": "application/json; charset=UTF-8",
    "User-Agent": f"tunekit/{VERSION}",
}  # Discord bars urllib's.


class Notifier:
    def __init__(self, settings: Notify, root: Path, warn: Callable[[str], None]) -> None:
        self._settings, self._root, self._warn = settings, root, warn
        self._causes: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._programs: list[subprocess.Popen[bytes]] = []
        self._has_warned = False

    def follow(self, view: SearchView, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Incident) and event.cause not in self._causes:
                self._causes.add(event.cause)
                text = f"search {view.record.name}: {wording.incident_text(event, view.folder.path)}"
                self._send(view, text, event="incident", trial=event.trial, cause=event.cause)

    def finish(self, view: SearchView) -> None:
        record, best = view.record, view.record.best
        result = f"; best is trial {best.id}, {record.objective.metric} {wording.number(best.score)}" if best else ""
        leader = best and {"id": best.id, "score": best.score, "config": masked(best.config)}
        self._send(view, state_line(view) + result, event="end", reason=record.reason, best=leader)
        if not wait_until(lambda: not any(thread.is_alive() for thread in self._threads), _SECONDS_AT_THE_END):
            self._fail(f"no answer within {_SECONDS_AT_THE_END:g} s of the search's end")
        for program in self._programs:
            self._kill(program)

    def _send(self, view: SearchView, text: str, **facts: Any) -> None:
        record = view.record
        about = {"search": record.name, "folder": str(view.folder.path), "state": record.state}
        message = {"text": wording.harmless(masked_text(text, record.secrets)), **about, **facts}
        for deliver, is_wanted in (self._run, self._settings.command), (self._post, self._settings.url):
            if is_wanted:
                self._threads.append(
                    threading.Thread(target=deliver, args=(message,), name="tunekit-notify", daemon=True)
                )
                self._threads[-1].start()

    def _run(self, message: dict[str, Any]) -> None:
        assert self._settings.command
        try:
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "process_group": 0}
            program = subprocess.Popen(self._settings.command, cwd=self._root, stdin=subprocess.PIPE, **quiet)
            self._programs.append(program)
            program.communicate(json_text(message).encode(), _SECONDS_FOR_ONE)
        except OSError as error:
            self._fail(f"{self._settings.command[0]}: {error.strerror}")
        except subprocess.TimeoutExpired:
            self._fail(f"no answer within {_SECONDS_FOR_ONE:g} s")
            self._kill(program)
        else:
            if program.returncode:
                self._fail(f"{self._settings.command[0]} {processes.describe_exit(program.returncode)}")

    def _post(self, message: dict[str, Any]) -> None:
        try:
            url = os.path.expandvars(self._settings.url or "")
            data = json_text(_body(urlsplit(url).path, message)).encode()
            urllib.request.urlopen(urllib.request.Request(url, data, _HEADERS), timeout=_SECONDS_FOR_ONE).close()
        except OSError as error:
            self._fail(str(error))
        except (ValueError, HTTPException) as error:
            self._fail(type(error).__name__)  # Its message may have the URL.

    def _kill(self, program: "subprocess.Popen[bytes]") -> None:
        if program.poll() is None and (process := processes.find(program.pid)):
            processes.kill_all(lambda: processes.with_descendants([process]), 2)

    def _fail(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"a notification was not delivered ({reason})")


def _body(path: str, message: dict[str, Any]) -> dict[str, Any]:
    """As the chat service takes it whose webhooks have such a path. None of them may mention anybody."""
    text = message["text"][:_LONGEST_TEXT]
    if re.match(r"/api/(v\d+/)?webhooks/", path):  # Discord
        return message | {"content": text, "allowed_mentions": {"parse": []}}
    if path.startswith("/v1/spaces/"):  # Google Chat, which refuses any other field
        return {"text": text.replace("<users/", "< users/")}
    if re.search("/(workflows|webhookb2)/", path):  # Teams
        block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
        card["$schema"] = "http://adaptivecards.io/schemas/adaptive-card.json"
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return message | {"type": "message", "attachments": [attachment]}
    return message | {"text": html.escape(text, quote=False)} if path.startswith("/services/") else message  # Slack
