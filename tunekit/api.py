"""The Python interface."""

import atexit
import os
import signal
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, overload

from tunekit.basics.errors import TunekitError
from tunekit.basics.values import flatten, plain
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.experiment.validation import build_experiment, validated
from tunekit.planning.recorded import to_confirm
from tunekit.planning.stored_code import CodeChoice
from tunekit.runner.console import console_display
from tunekit.runner.search import Search
from tunekit.store import requests
from tunekit.store.view import SearchView
from tunekit.system.clock import wait_until
from tunekit.views.display import Display
from tunekit.views.notebook import is_in_notebook
from tunekit.views.result import Result

_SECONDS_TO_START = 120.0
Source = Callable[..., Any] | str | os.PathLike[str]


def search(
    trainable: Source,
    *,
    fresh: bool = False,
    retry_failed: bool = False,
    code: CodeChoice | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Run a search, or resume it, and return its result.

    `trainable` is training code or the path of an experiment file, and `settings` are that file's keys.
    After an edit, `code` says whether a resume runs the search's stored code (`"old"`) or the `"new"`.
    `callbacks` are functions that get each journal event, or Ray Tune callbacks. Bad input raises `InputError`.
    """
    options: dict[str, Any] = {"fresh": fresh, "retry_failed": retry_failed, "code": code, "callbacks": callbacks}
    return start(trainable, quiet=quiet, **options, **settings)._wait_in_the_foreground()


def start(
    trainable: Source,
    *,
    fresh: bool = False,
    retry_failed: bool = False,
    code: CodeChoice | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
    **settings: Any,
) -> "RunningSearch":
    """The same search in the background. Bad settings, and code that cannot be pickled, are refused at once."""
    experiment = _experiment(trainable, settings, checks_code=code != "old")
    options: dict[str, Any] = {"fresh": fresh, "retry_failed": retry_failed, "code": code, "callbacks": callbacks}
    return RunningSearch(Search(experiment, keep_warm=is_in_notebook(), **options), quiet)


def load(path: str | os.PathLike[str]) -> Result:
    """The search in a folder, or that of an experiment file, as it stands now."""
    view = SearchView.read(Path(path))
    for damage in view.record.damage:
        warnings.warn(damage.message, stacklevel=2)
    return Result(view, partial(_confirm, view.folder.path, None))


def _confirm(folder: Path, search: Search | None, trainable: Any, top: int, seeds: int, quiet: bool) -> Result:
    """`search` is the one that has run in this process, whose function and objects no folder holds."""
    if search and not trainable:
        wanted = validated({"name": "-", "metric": "-", "mode": "min", "confirm": {"top": top, "seeds": seeds}}).confirm
        assert wanted
        search = search.confirmation(wanted)
    else:
        experiment = to_confirm(SearchView.read(folder), top, seeds, trainable)
        search = Search(experiment, keep_warm=is_in_notebook(), only_confirms=True)
    return RunningSearch(search, quiet)._wait_in_the_foreground()


class RunningSearch:
    """A search on a thread of its own, where a `KeyboardInterrupt` cannot cut its clean-up in half."""

    def __init__(self, search: Search, quiet: bool) -> None:
        screen = ExitStack()
        display = Display() if quiet else screen.enter_context(console_display())
        self.folder = search.folder.path
        self._search = search
        self._outcome: SearchView | BaseException | None = None
        self._over = threading.Event()
        atexit.register(self._end, "stopped", "the program that started it has ended")
        threading.Thread(target=self._run, args=(display, screen), name="tunekit-search", daemon=True).start()

    @property
    def done(self) -> bool:
        return self._over.is_set()

    def wait(self, timeout: float | None = None) -> Result:
        """The search watches its own parts, so this returns even without a `timeout`."""
        if not self._over.wait(timeout):
            raise TimeoutError(f"the search is still running after {timeout:g} s")
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        if self._outcome is None:
            raise TunekitError("the search was stopped before it began")
        return Result(self._outcome, partial(_confirm, self.folder, self._search), self._search.space)

    def add(self, config: Mapping[str, Any] | None = None, /, **values: Any) -> str:
        """Queue a config. Like `set` and `stop(trial)`, it returns what has happened, or raises why nothing has."""
        return self._send("add", plain({**(config or {}), **values}))

    def set(self, settings: Mapping[str, Any] | None = None, /, **values: Any) -> str:
        """Change the budget, `concurrency` or `watchdog`."""
        return self._send("set", flatten(plain({**(settings or {}), **values})))

    @overload
    def stop(self) -> Result: ...
    @overload
    def stop(self, trial: int) -> str: ...
    def stop(self, trial: int | None = None) -> Result | str:
        """End one trial, as pruned. Or end them all within ten seconds, and the same call resumes the search."""
        if trial is not None:
            return self._send("stop", int(trial))
        self._end("stopped", "`stop()` asked for it")
        return self.wait(0)

    def __repr__(self) -> str:
        return f"<RunningSearch in {self.folder}, {'over' if self.done else 'running'}>"

    def _wait_in_the_foreground(self) -> Result:
        def end_and_die(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._search.stop("SIGTERM", "it got SIGTERM")
            self._over.wait()
            signal.raise_signal(signal.SIGTERM)

        is_main = threading.current_thread() is threading.main_thread()
        if takes_sigterm := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, end_and_die)
        try:
            return self.wait()
        except KeyboardInterrupt:
            self._end("SIGINT", "it was interrupted from the keyboard")
            raise
        finally:
            if takes_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _send(self, verb: str, argument: Any) -> str:
        """It waits for a search that is still starting."""
        wait_until(lambda: self.done or self._search.is_searching, _SECONDS_TO_START)
        if self.done:
            self.wait()  # Raises why it could not start.
        return requests.send(self._search.folder, verb, argument, seconds=10.0)

    def _end(self, reason: str, message: str) -> None:
        self._search.stop(reason, message)
        self._over.wait(60)

    def _run(self, display: Display, screen: ExitStack) -> None:
        try:
            with screen:
                self._outcome = self._search.run(display)
        except BaseException as error:  # noqa: BLE001 - `wait` raises it
            self._outcome = error
        atexit.unregister(self._end)
        self._over.set()


def _experiment(source: Source, settings: dict[str, Any], checks_code: bool) -> Experiment:
    names_code = callable(source) or (
        isinstance(source, str) and not os.path.exists(source) and (":" in source or "." not in source)
    )
    if not names_code and isinstance(source, str | os.PathLike):
        if settings.get("output"):
            settings["output"] = from_working_directory(settings["output"])
        return read_experiment(Path(source).expanduser(), (), settings, checks_code)
    name = source.rpartition(":")[2] if isinstance(source, str) else getattr(source, "__name__", "search")
    return build_experiment({"name": name.strip("<>"), "trainable": source, **settings}, Path.cwd(), None, checks_code)


def from_working_directory(path: str | os.PathLike[str]) -> str:
    """A path that was typed in a call or a command does not start at the experiment file's folder."""
    return os.path.abspath(os.path.expanduser(os.path.expandvars(path)))
