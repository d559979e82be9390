"""Tell a program or a URL of a search's end, and of the first incident of each kind, without waiting."""

import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

from tunekit.analysis import wording
from tunekit.basics.secrets import masked, masked_text
from tunekit.basics.values import json_text
from tunekit.experiment.settings import Notify
from tunekit.model.events import Event, Incident
from tunekit.runner import webhooks
from tunekit.store.view import SearchView
from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.views.summary import state_line

_SECONDS_FOR_ONE, _SECONDS_AT_THE_END = 30.0, 5.0


class Notifier:
    def __init__(self, settings: Notify, root: Path, warn: Callable[[str], None]) -> None:
        self._settings, self._root, self._warn = settings, root, warn
        self._causes: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._programs: list[subprocess.Popen[bytes]] = []
        self._has_warned = False

    def follow(self, view: SearchView, events: Sequence[Event]) -> None:
        """Tell of the first incident with each cause. A fault that hits every trial must not flood the receiver."""
        for event in events:
            if isinstance(event, Incident) and event.cause not in self._causes:
                self._causes.add(event.cause)
                text = f"search {view.record.name}: {wording.incident_text(event, view.folder.path)}"
                self._send(view, text, event="incident", trial=event.trial, cause=event.cause)

    def finish(self, view: SearchView) -> None:
        """Tell of the search's end, and give all deliveries a few seconds to finish."""
        record, text, leader = view.record, state_line(view), None
        if best := record.best:
            score, _ = wording.winning_score(record, best)
            text += f"; best is trial {best.id}, {record.objective.metric} {score}"
            leader = {"id": best.id, "score": best.score, "config": masked(best.config)}
        self._send(view, text, event="end", reason=record.reason, best=leader)
        if not wait_until(lambda: not any(thread.is_alive() for thread in self._threads), _SECONDS_AT_THE_END):
            self._fail(f"no answer within {_SECONDS_AT_THE_END:g} s of the search's end")
        for program in self._programs:
            self._kill(program)

    def _send(self, view: SearchView, text: str, **facts: Any) -> None:
        """Send one message to the command and to the URL. It leaves this machine, so its secrets are masked."""
        record = view.record
        about = {"search": record.name, "folder": str(view.folder.path), "state": record.state}
        message = {"text": wording.harmless(masked_text(text, record.secrets)), **about, **facts}
        if self._settings.command:
            self._in_the_background(self._run_the_command, message)
        if self._settings.url:
            self._in_the_background(self._post, message)

    def _in_the_background(self, deliver: Callable[[dict[str, Any]], None], message: dict[str, Any]) -> None:
        """Deliver on a thread of its own, so that a slow receiver cannot hold up the search."""
        thread = threading.Thread(target=deliver, args=(message,), name="tunekit-notify", daemon=True)
        self._threads.append(thread)
        thread.start()

    def _run_the_command(self, message: dict[str, Any]) -> None:
        """Run the user's `notify` command with the message as JSON on its standard input, and kill it if it hangs."""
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
        """Post the message to the user's webhook. Any failure is only a warning."""
        try:
            webhooks.post(os.path.expandvars(self._settings.url or ""), message, _SECONDS_FOR_ONE)
        except OSError as error:
            self._fail(str(error))
        except (ValueError, HTTPException) as error:
            self._fail(type(error).__name__)  # Its message may have the URL, which is a secret.

    def _kill(self, program: "subprocess.Popen[bytes]") -> None:
        if program.poll() is None and (process := processes.find(program.pid)):
            processes.kill_all(lambda: processes.with_descendants([process]), 2)

    def _fail(self, reason: str) -> None:
        """Warn of the first failure only. A lost notification never harms the search."""
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"a notification was not delivered ({reason})")
