"""Make this Python read the user's source files from the snapshot that was taken when the search started.

Every file keeps its own path, so `__file__`, tracebacks and stacks lead to the user's folder; only its bytes come
from the snapshot. A file that the snapshot lacks is read in place, and so is one that a trial itself writes.

An attempt calls `install`. For programs and other child processes, the snapshot holds a copy of this file as
`sitecustomize.py`, and is put on PYTHONPATH. So it must run in any Python from 3.8 on, without tunekit.
"""

from __future__ import annotations

import _io
import io
import linecache
import marshal
import os
import sys
from importlib import import_module, machinery

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python program.
if TYPE_CHECKING:
    from types import CodeType, TracebackType
    from typing import Any

ENTRY, FILES, IN_USE = "sitecustomize.py", "files", "in-use"
"""In a snapshot: this module, the copies under their absolute paths, and a sign that a process reads them."""
STANDALONE = "tunekit_standalone"
"""Also there: a copy of `tunekit.training.standalone`, through which a program's steps count as progress."""

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".json")


def is_library(path: str) -> bool:
    return "/site-packages" in path or "/dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def copy_of(snapshot: str, path: str) -> str:
    """Where the file is or would be in the snapshot, however its folder is spelt."""
    folder, name = os.path.split(path)
    return os.path.join(snapshot, FILES, os.path.realpath(folder).lstrip(os.sep), name)


def pass_on(snapshot: str) -> None:
    """To the Python processes that this one starts."""
    others = os.environ.get("PYTHONPATH", "")
    if snapshot not in others.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [snapshot, others]))


def install(snapshot: str) -> _Hook | None:
    """`None` if this process already reads a snapshot."""
    if hasattr(getattr(io.open_code, "__self__", None), "snapshot"):
        return None
    hook = _Hook(snapshot)
    hook.install()
    return hook


class _Hook:
    def __init__(self, snapshot: str) -> None:
        self.snapshot = snapshot
        self._taken = os.stat(os.path.join(snapshot, ENTRY)).st_mtime_ns
        self._open_code = io.open_code
        self._read_lines = linecache.updatecache

    def install(self) -> None:
        # Loaders, runpy and debuggers all read code through `open_code`.
        io.open_code = _io.open_code = self.open_code
        linecache.updatecache = self.read_lines
        get_code = machinery.SourceFileLoader.get_code
        machinery.SourceFileLoader.get_code = lambda loader, name: (  # type: ignore[method-assign,assignment]
            self.compiled(loader, name) or get_code(loader, name)
        )
        sys.path_hooks.insert(0, self.finder)
        for folder in [folder for folder in sys.path_importer_cache if self.has_folder(folder)]:
            del sys.path_importer_cache[folder]
        sys.addaudithook(self.on_audit)
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _print_exception
        if not os.path.exists(sign := os.path.join(self.snapshot, IN_USE)):
            _write(sign, b"")

    def held(self, path: object) -> str | None:
        """The file's copy, if the snapshot has one."""
        if not isinstance(path, str) or is_library(path):
            return None
        copy = copy_of(self.snapshot, path)
        return copy if os.path.isfile(copy) else None

    def has_folder(self, path: object) -> bool:
        if not isinstance(path, str) or is_library(path):
            return False
        return os.path.isdir(copy_of(self.snapshot, os.path.join(path, "")))

    def open_code(self, path: str) -> Any:
        return self._open_code(self.held(path) or path)

    def read_lines(self, filename: str, module_globals: Any = None) -> list[str]:
        """For tracebacks and `inspect.getsource`."""
        if not (copy := self.held(filename)):
            return self._read_lines(filename, module_globals)
        lines = self._read_lines(copy)
        linecache.cache[filename] = (0, None, lines, filename)  # Without a time, it is never checked against the file.
        return lines

    def compiled(self, loader: Any, name: str | None) -> CodeType | None:
        """Never from the user's `__pycache__`, which may be of another version of the file."""
        path = loader.path
        if (name or loader.name).partition(".")[0] == "tunekit" or not (copy := self.held(path) or self._hold(path)):
            return None
        # A subclass, such as a type checker's, compiles in its own way.
        may_cache = type(loader) is machinery.SourceFileLoader
        cache = f"{copy}.{sys.implementation.cache_tag}-{sys.flags.optimize}.pyc"
        if may_cache and os.path.exists(cache):
            cached: CodeType = marshal.loads(_read(cache))
            if cached.co_filename == path:
                return cached
        code: CodeType = loader.source_to_code(_read(copy), path)
        if may_cache:
            _write(cache, marshal.dumps(code))
        return code

    def _hold(self, path: str) -> str | None:
        """Add a module from a place that was not foreseen, if it is still as it was at the start."""
        if is_library(path) or not os.path.isfile(path):
            return None
        source = _read(path)
        if os.stat(path).st_ctime_ns < self._taken:
            _write(copy_of(self.snapshot, path), source)
        return self.held(path)

    def finder(self, folder: str) -> _Finder:
        if not self.has_folder(folder):
            raise ImportError("not in the snapshot")  # Python then asks its other hooks.
        return _Finder(folder, self)

    def on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A file that a trial writes is its output, and no longer the user's source."""
        if event == "open":
            path = arguments[0] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else None
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        path = os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""
        if path.endswith(_SUFFIXES) and (copy := self.held(path)):
            try:
                os.unlink(copy)
            except FileNotFoundError:
                return  # Another trial was first.


class _Finder(machinery.FileFinder):
    """Also finds the modules that have been deleted or moved since the start."""

    def __init__(self, folder: str, hook: _Hook) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._hook = hook

    def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
        found = super().find_spec(fullname, target)
        if found and isinstance(found.loader, machinery.ExtensionFileLoader):
            return found
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        for path, inside in (os.path.join(stem, "__init__.py"), [stem]), (f"{stem}.py", None):
            if self._hook.held(path):
                found = machinery.ModuleSpec(fullname, machinery.SourceFileLoader(fullname, path), origin=path)
                found.submodule_search_locations, found.has_location = inside, True
                return found
        if not found and self._hook.has_folder(stem):
            found = machinery.ModuleSpec(fullname, None)
            found.submodule_search_locations = [stem]
        return found


class _Script:
    """Runs the copy of the script in `python script.py`, which the interpreter would read for itself.

    The interpreter first asks for an importer of the script's path, to support zip files. This is that importer.
    """

    def __init__(self, path: str, copy: str) -> None:
        self._path, self._copy = path, copy

    def find_spec(self, name: str, target: object = None) -> machinery.ModuleSpec | None:
        if name != "__main__":
            return None
        return machinery.ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", __file__, "exec")

    def create_module(self, spec: object) -> None:
        """Python asks only whether a loader has this."""

    def run(self, main: dict[str, Any]) -> None:
        del sys.path_importer_cache[self._path]
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(self._path))]
        main.update(__spec__=None, __package__=None, __loader__=machinery.SourceFileLoader("__main__", self._path))
        exec(compile(_read(self._copy), self._path, "exec", dont_inherit=True), main)


def _print_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Python's own hook would show the lines of the edited files."""
    import traceback

    inner = trace
    while inner:
        if inner.tb_frame.f_code is _Script.run.__code__:
            trace = inner.tb_next
        inner = inner.tb_next
    traceback.print_exception(kind, error, trace)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, data: bytes) -> None:
    """Whole or not at all. A trial can do without anything that is written here, so a full disk does not end it."""
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(draft := f"{path}.{os.urandom(4).hex()}.new", "wb") as file:
            file.write(data)
        os.rename(draft, path)
    except OSError as error:
        print(f"tunekit cannot add to its snapshot of the code: {error}", file=sys.stderr)


def _standalone(name: str) -> Any:
    return import_module(f"{STANDALONE}.{name}")


def _start_program() -> None:
    snapshot = os.path.dirname(__file__)
    if os.path.isdir(attempt := os.environ.get("TUNEKIT_ATTEMPT", "")):
        _standalone("imports").when_imported(
            "torch", lambda: _standalone("torch_hooks").install(_standalone("heartbeats").Heartbeats(attempt))
        )
    sys.path[:] = [path for path in sys.path if path != snapshot]
    hook, word = install(snapshot), sys.argv[0]
    if hook and word not in ("", "-", "-c", "-m") and (copy := hook.held(word)):
        script = os.path.join(os.getcwd(), word)
        if not os.path.isfile(script) or _read(script) != _read(copy):
            sys.path_importer_cache[script] = _Script(script, copy)
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The installation's own, which this file has hidden.
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start_program()
