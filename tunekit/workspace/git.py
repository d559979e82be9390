"""Give a sandbox a repository of its own that reads like the project's.

It has copies of the small files, such as the index and the refs, and borrows the objects through git's `alternates`.
So `git status` says what it says in the project, and `git commit` or `git stash` changes nothing there.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from tunekit.workspace.builder import Builder

_NOT_COPIED = {"objects", "modules", "worktrees", "lfs", "annex", "commondir", "gitdir"}
_TRUST_COPIES = b"\n[core]\n\tcheckStat = minimal\n\ttrustctime = false\n"
"""A copy has its original's size and time, but another inode. Without this, git would read every file again."""


def place_repository(builder: Builder, sandbox: str, path: str) -> None:
    """Give the sandbox its own version of the repository at `path`.

    `path` is a `.git` folder, or the file that stands for one in a worktree or a submodule.
    """
    folders = _folders_of(Path(path))
    if not folders or not builder.folder(path):
        return
    for folder in folders:
        _copy_without_objects(folder, Path(sandbox + path))
    config = Path(sandbox + path, "config")
    settings = config.read_bytes() if config.exists() else b""
    if not os.path.isdir(path):
        # These lines say where the repository's files are, and here they are beside it.
        settings = re.sub(rb"(?m)^\s*(worktree|bare)\s*=.*\n", b"", settings)
    config.write_bytes(settings + _TRUST_COPIES)


def _folders_of(entry: Path) -> list[Path]:
    """Return the folders that hold the repository of a `.git` entry, or none if it leads nowhere.

    A worktree has two: the main repository's, and then its own, whose files take precedence.
    """
    if entry.is_dir():
        return [entry]
    own = entry.parent / os.fsdecode(entry.read_bytes()).removeprefix("gitdir:").strip()
    if not own.is_dir():
        return []
    common = own / "commondir"
    if common.exists():
        return [own / common.read_text().strip(), own]
    return [own]


def _copy_without_objects(repository: Path, target: Path) -> None:
    """Copy the repository's small files, and let the copy borrow the original's objects.

    `modules` is left out too, as each submodule's repository is placed with its own `.git` entry.
    """

    def left_out(folder: str, names: list[str]) -> set[str]:
        useless = {name for name in names if name.endswith((".sample", ".lock"))}
        if Path(folder) == repository:
            return useless | _NOT_COPIED
        return useless

    shutil.copytree(repository, target, ignore=left_out, copy_function=_copy_if_there, dirs_exist_ok=True)
    if (objects := repository / "objects").is_dir():
        (target / "objects/info").mkdir(parents=True, exist_ok=True)
        (target / "objects/info/alternates").write_bytes(os.fsencode(objects.resolve()) + b"\n")


def _copy_if_there(source: str, target: str) -> None:
    """Copy a regular file, unless it has vanished.

    The user may be running git meanwhile, and one of its daemons may have a socket here.
    """
    with suppress(FileNotFoundError):
        if os.path.isfile(source):
            shutil.copy2(source, target)
