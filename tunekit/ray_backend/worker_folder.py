"""The scratch folder of `tunekit worker`, through which Ray's processes on its node tell it how they are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VARIABLE = "TUNEKIT_WORKER"


class WorkerFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem = path / "problem"
        """Why this machine cannot run the search's trials."""

    @classmethod
    def of_this_node(cls) -> "WorkerFolder | None":
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Mark this process as busy with a trial, so that the worker waits for it to save after SIGTERM."""
        mark = self.path / f"{os.getpid()}.supervisor"
        mark.touch()
        try:
            yield
        finally:
            mark.unlink(missing_ok=True)

    def supervisors(self) -> set[int]:
        """Return the process ids of the supervisors that have a trial, or died with one."""
        return {int(mark.stem) for mark in self.path.glob("*.supervisor")}
