"""For a script that starts a Ray of its own, and tells the test what it has seen there."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

from support.project import shared_project
from tunekit.system import processes
from tunekit.system.files import make_scratch


def seen_by(script, folder):
    """Run the script in a process of its own, and return what it has put into `seen` while `observing`."""
    with shared_project(folder) as project:
        project.python(f"import sys\nsys.path.insert(0, {str(Path(__file__).parents[1])!r})\n{dedent(script)}")
    return json.loads((folder / "seen.json").read_text())


@contextmanager
def observing(seen):
    """In the script, yield a folder for Ray. Afterwards, end Ray and hand `seen` to the test."""
    import ray

    processes.adopt_orphans()
    scratch = make_scratch()
    try:
        yield scratch
    finally:
        ray.shutdown()
        processes.kill_descendants()
        shutil.rmtree(scratch)
    Path("seen.json").write_text(json.dumps(seen))
