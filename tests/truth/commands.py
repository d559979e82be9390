"""Two ways to run a command. Each returns its exit status, or `KILLED`.

After `lines` lines of the journal, the command is sent the signal `by`, or `meanwhile` is called.
"""

import io
import signal
import subprocess
import time
from contextlib import redirect_stdout

import typer.main

import tunekit
from support.leftovers import Leftovers
from support.project import TUNEKIT
from support.without_ray import Killed, Run
from tunekit.analysis.confirmation import has_failed_repeats
from tunekit.basics.errors import InputError
from tunekit.cli.main import app
from tunekit.store.folder import SearchFolder

KILLED = -signal.SIGKILL
INTERRUPTED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_COMMAND = typer.main.get_command(app)


def call(*words):
    """Returns the exit status, and raises what the command would print as an error."""
    return _COMMAND.main([str(word) for word in words], standalone_mode=False) or 0


def printed(*words):
    with redirect_stdout(io.StringIO()) as output:
        call(*words)
    return output.getvalue()


class InThisProcess:
    def __init__(self, case):
        self._case = case
        self.output = ""

    def search(self, code=None, retry_failed=False, **timing):
        case = self._case
        if not case.from_python:
            return self.run(*_search_words(case, code, retry_failed), **timing)

        def search():
            keywords = case.python_space | ({"code": code} if code else {})
            result = tunekit.search(case.root / "exp.yaml", retry_failed=retry_failed, **keywords)
            lacks_a_seed = has_failed_repeats(SearchFolder(case.folder).read())
            return 0 if result.state == "finished" and result.best and not lacks_a_seed else 1

        return self._run(search, **timing)

    def run(self, *words, **timing):
        return self._run(lambda: call(*words), **timing)

    def _run(self, command, lines=None, by=signal.SIGKILL, meanwhile=None):
        handlers, errors = {number: signal.getsignal(number) for number in _SIGNALS}, []

        def steer():
            try:
                meanwhile()
            except Exception as error:  # noqa: BLE001 - raised below, on the test's thread
                errors.append(error)

        run = Run(lines, by, meanwhile and steer)
        with redirect_stdout(io.StringIO()) as output:
            try:
                status = command()
            except InputError as error:
                print(f"error: {error}")
                status = 2
            except KeyboardInterrupt:
                status = 128 + signal.SIGINT
            except Killed:
                status = KILLED
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
                if run.is_steered:
                    run.user.join()
        self.output = output.getvalue()
        if errors:
            raise errors[0]
        return status


class Installed:
    def __init__(self, case):
        self._case = case
        self.output = ""

    def search(self, code=None, retry_failed=False, **timing):
        return self.run(*_search_words(self._case, code, retry_failed), **timing)

    def run(self, *words, lines=None, by=signal.SIGKILL):
        leftovers, log = Leftovers(), self._case.outside / "output.txt"
        last = lines and self._lines() + lines + 1
        with log.open("w") as output:
            command = subprocess.Popen([TUNEKIT, *map(str, words)], stdout=output, stderr=subprocess.STDOUT)
        try:
            while command.poll() is None and not (last and self._lines() >= last):
                time.sleep(0.005)
            command.send_signal(by)
            command.wait(60)
        finally:
            command.kill()
            status = command.wait()
            leftovers.assert_none(within=40)
        self.output = log.read_text()
        return status

    def _lines(self):
        journal = self._case.folder / "journal.jsonl"
        return journal.read_bytes().count(b"\n") if journal.exists() else 0


def _search_words(case, code, retry_failed):
    words = ["search", case.root / "exp.yaml"]
    if code:
        words += ["--code", code]
    return [*words, "--retry-failed"] if retry_failed else words
