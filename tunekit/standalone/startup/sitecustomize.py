"""Python runs this at its start, as a trial has this folder on PYTHONPATH. It adds tunekit's hooks to any program."""

import importlib.util
import os
import sys

_PACKAGE = "tunekit_standalone"
"""The hooks are loaded under a name of their own, as this Python may lack tunekit, or have another version."""


def _start() -> None:
    """Lead this Python's imports into the trial's sandbox, and have its torch send heartbeats once it is imported."""
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    _register_the_package(os.path.dirname(here))
    imports = importlib.import_module(f"{_PACKAGE}.imports")
    importlib.import_module(f"{_PACKAGE}.sandbox").begin_inside()
    attempt_folder = os.environ.get("TUNEKIT_ATTEMPT", "")
    if os.path.isdir(attempt_folder):
        _listen_to_the_program(attempt_folder)
        if "TUNEKIT_LIST_OPTIONS" in os.environ:  # This is `tunekit init`, which has no watchdog.
            importlib.import_module(f"{_PACKAGE}.options").watch(attempt_folder)
        else:
            imports.when_imported("torch", lambda: _watch_torch(attempt_folder))
    _run_the_hidden_sitecustomize()


def _register_the_package(folder: str) -> None:
    """Make the modules of the folder importable as those of `_PACKAGE`."""
    spec = importlib.util.spec_from_file_location(_PACKAGE, f"{folder}/__init__.py")
    assert spec
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)


def _listen_to_the_program(attempt_folder: str) -> None:
    """Add the hooks that the supervisor has asked for. Each is imported only then, to keep Python's start quick."""
    if "TUNEKIT_TRACKERS" in os.environ:
        trackers = os.environ["TUNEKIT_TRACKERS"].split(",")
        importlib.import_module(f"{_PACKAGE}.trackers").listen(trackers, attempt_folder)
    if "TUNEKIT_VALUES" in os.environ:
        importlib.import_module(f"{_PACKAGE}.taken_values").watch(attempt_folder)


def _watch_torch(attempt_folder: str) -> None:
    """Count torch's optimizer steps and forward calls as the progress of this attempt."""
    heartbeats = importlib.import_module(f"{_PACKAGE}.heartbeats")
    torch_hooks = importlib.import_module(f"{_PACKAGE}.torch_hooks")
    torch_hooks.install(heartbeats.Heartbeats(attempt_folder))


def _run_the_hidden_sitecustomize() -> None:
    """Import the installation's own `sitecustomize`, if it has one, since Python has found this file in its place."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
