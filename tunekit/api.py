"""Run and load searches from Python: `search`, `start` and `load`.

A search always runs on a thread of its own, where a `KeyboardInterrupt` cannot cut its clean-up in half. `search` is
`start` followed by a wait.
"""

import atexit
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, overload

from tunekit.basics import spelling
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
_SECONDS_TO_ANSWER = 10.0
_SECONDS_TO_STOP = 60.0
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
    running = start(
        trainable, fresh=fresh, retry_failed=retry_failed, code=code, callbacks=callbacks, quiet=quiet, **settings
    )
    return running._wait_in_the_foreground()


@spelling.for_python()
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
    """Start a search in the background. Bad settings, and code that cannot be pickled, are refused at once.

    The arguments are those of `search`.
    """
    # Under `code="old"` the stored code runs, so the project's own files may be broken or gone.
    experiment = _experiment(trainable, settings, checks_code=code != "old")
    new_search = Search(
        experiment, fresh=fresh, retry_failed=retry_failed, code=code, callbacks=callbacks, keep_warm=is_in_notebook()
    )
    return RunningSearch(new_search, quiet)


def load(path: str | os.PathLike[str]) -> Result:
    """Return the search in a folder, or that of an experiment file, as it stands now."""
    view = SearchView.read(Path(path))
    for damage in view.record.damage:
        warnings.warn(damage.message, stacklevel=2)
    return Result(view, partial(_confirm, view.folder.path, None))


@spelling.for_python()
def _confirm(folder: Path, original: Search | None, trainable: Any, top: int, seeds: int, quiet: bool) -> Result:
    """Carry out `Result.confirm`.

    If the `original` search ran in this process, its function and objects are used again, as no folder holds those.
    """
    if original and not trainable:
        # A minimal experiment is built only so that `top` and `seeds` are validated like those in a file.
        minimal = validated({"name": "-", "metric": "-", "mode": "min", "confirm": {"top": top, "seeds": seeds}})
        assert minimal.confirm
        confirmation = original.confirmation(minimal.confirm)
    else:
        experiment = to_confirm(SearchView.read(folder), top, seeds, trainable)
        confirmation = Search(experiment, keep_warm=is_in_notebook(), only_confirms=True)
    return RunningSearch(confirmation, quiet)._wait_in_the_foreground()


class RunningSearch:
    """A search that runs in the background. It is stopped gracefully if the program ends first."""

    def __init__(self, search: Search, quiet: bool) -> None:
        # The display is opened here, so that a notebook puts it into the calling cell. The search's thread closes it.
        screen = ExitStack()
        display = Display() if quiet else screen.enter_context(console_display())
        self.folder = search.folder.path
        self._search = search
        self._final_view: SearchView | None = None
        self._error: BaseException | None = None
        self._over = threading.Event()
        atexit.register(self._stop_and_wait, "stopped", "the program that started it has ended")
        threading.Thread(target=self._run, args=(display, screen), name="tunekit-search", daemon=True).start()

    @property
    def done(self) -> bool:
        return self._over.is_set()

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the search's end, and return its result. It watches its own parts, so no `timeout` is needed."""
        try:
            has_ended = self._over.wait(timeout)
        except KeyboardInterrupt:
            raise _interrupt("the search goes on; `stop()` ends it") from None
        if not has_ended:
            raise TimeoutError(f"the search is still running after {timeout:g} s")
        if self._error is not None:
            raise self._error
        if self._final_view is None:
            raise TunekitError("the search was stopped before it began")
        return Result(self._final_view, partial(_confirm, self.folder, self._search), self._search.space)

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
        """Stop the search within ten seconds and return its result, or end only one `trial`, which counts as pruned.

        The call that started a stopped search also resumes it.
        """
        if trial is not None:
            return self._send("stop", int(trial))
        self._stop_and_wait("stopped", "`stop()` asked for it")
        return self.wait(0)

    def __repr__(self) -> str:
        return f"<RunningSearch in {self.folder}, {'over' if self.done else 'running'}>"

    @spelling.for_python()
    def _run(self, display: Display, screen: ExitStack) -> None:
        """Run the search on its own thread, and keep its outcome for `wait`."""
        try:
            with screen:
                self._final_view = self._search.run(display)
        except BaseException as error:  # noqa: BLE001 - `wait` raises it
            self._error = error
        atexit.unregister(self._stop_and_wait)
        self._over.set()

    def _wait_in_the_foreground(self) -> Result:
        """Wait for the result. Ctrl-C and SIGTERM stop the search gracefully, and then have their usual effect."""
        with _handling_sigterm(self._stop_and_die):
            try:
                return self.wait()
            except KeyboardInterrupt:
                self._stop_and_wait("SIGINT", "it was interrupted from the keyboard")
                raise _interrupt("the search has stopped, and can be resumed") from None

    def _stop_and_die(self, signal_number: int, frame: object) -> None:
        """On SIGTERM, stop the search, and then let the signal end the process as it would have.

        The wait covers the trials' time to save, which is `watchdog.sigterm`, and then that of any other stop.
        """
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._search.stop("SIGTERM", "it got SIGTERM")
        ending = self._search.interrupt.ending
        assert ending
        wait_until(self._over.is_set, ending.seconds_to_save + _SECONDS_TO_STOP)
        signal.raise_signal(signal.SIGTERM)

    def _stop_and_wait(self, reason: str, message: str) -> None:
        """Stop the search and give it time to clean up. Its thread is a daemon, which an exit would cut short."""
        self._search.stop(reason, message)
        self._over.wait(_SECONDS_TO_STOP)

    def _send(self, verb: str, argument: Any) -> str:
        """Send the search a request, and return its answer. If it is still starting, wait for that first."""
        wait_until(lambda: self.done or self._search.is_searching, _SECONDS_TO_START)
        if self.done:
            self.wait()  # If the search could not start, this raises the reason.
        return requests.send(self._search.folder, verb, argument, seconds=_SECONDS_TO_ANSWER)


def _interrupt(what_follows: str) -> KeyboardInterrupt:
    """Return an interrupt that IPython shows as one line. Its traceback would only have the wait for a thread."""
    interrupt = KeyboardInterrupt()
    vars(interrupt)["_render_traceback_"] = lambda: [f"KeyboardInterrupt: {what_follows}"]
    return interrupt


@contextmanager
def _handling_sigterm(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install this handler of SIGTERM for the block, so that the signal stops the search gracefully.

    Nothing is installed if the program has a handler of its own or ignores the signal. Nor is it outside the main
    thread, where Python forbids that.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _experiment(source: Source, settings: dict[str, Any], checks_code: bool) -> Experiment:
    """Return the experiment of a file with `settings` in place of its keys, or build one around training code."""
    if isinstance(source, str | os.PathLike) and not _is_training_code(source):
        if settings.get("output"):
            settings["output"] = from_working_directory(settings["output"])
        return read_experiment(Path(source).expanduser(), (), settings, checks_code)
    keys = {"name": _default_name(source), "trainable": source, **settings}
    return build_experiment(keys, Path.cwd(), None, checks_code)


def _is_training_code(source: Source) -> bool:
    """Tell whether this is training code or its name, such as "train.py:train", and not an experiment file's path.

    A word without a dot is taken for a name in Tune's registry, such as "PPO". A file that exists is always a path.
    """
    if callable(source):
        return True
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return ":" in source or "." not in source


def _default_name(trainable: Source) -> str:
    """Return the name of the training function, which a search takes unless it is given one."""
    if isinstance(trainable, str):
        _, _, name = trainable.rpartition(":")
    else:
        name = getattr(trainable, "__name__", "search")
    return name.strip("<>")  # A lambda's name is "<lambda>".


def from_working_directory(path: str | os.PathLike[str]) -> str:
    """Make absolute a path that was typed in a call or a command. Otherwise it would start at the experiment file."""
    return os.path.abspath(os.path.expanduser(os.path.expandvars(path)))
