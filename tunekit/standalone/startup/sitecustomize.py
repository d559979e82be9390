"""Python runs this at its start, as a trial has this folder on PYTHONPATH. It adds tunekit's hooks to any program."""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    # Under a name of its own, as this Python may lack tunekit, or have another version.
    spec = importlib.util.spec_from_file_location("tunekit_standalone", f"{os.path.dirname(here)}/__init__.py")
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    imports, sandbox = (importlib.import_module(f"{spec.name}.{name}") for name in ("imports", "sandbox"))
    sandbox.begin_inside()

    def watch_torch() -> None:
        beats, hooks = (importlib.import_module(f"{spec.name}.{name}") for name in ("heartbeats", "torch_hooks"))
        hooks.install(beats.Heartbeats(attempt))

    if os.path.isdir(attempt := os.environ.get("TUNEKIT_ATTEMPT", "")):
        imports.when_imported("torch", watch_torch)

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The installation's own, which this file has hidden.
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
