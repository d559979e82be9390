import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tunekit.analysis.importances import importances_of
from tunekit.system.clock import wait_until
from tunekit.tracking import sync as sync_module
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target, sqlite_uri

pytestmark = pytest.mark.slow


def test_the_end_of_a_search_waits_for_a_database_that_is_slow_to_create(project, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / "search", project.folder.path)
    database, warnings = project.root / "mlflow.db", []
    clock = SimpleNamespace(now=lambda: 0.0)
    monkeypatch.setattr(sync_module, "WatchClock", lambda: clock)

    def let_the_creation_take_long():
        if not database.exists():
            clock.now = lambda: 100.0
        return True

    with closing(Sync(project.folder, Target(sqlite_uri(database), "exp"), warnings.append)) as sync:
        sync.follow()
        assert wait_until(lambda: any(project.root.glob("*mlflow.db*")), 120)
        sync.tend()

        assert (sync.finish(let_the_creation_take_long), warnings) == (True, [])
        assert sync.cache == {"importances": importances_of(project.folder.read())}
