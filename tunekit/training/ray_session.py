"""Serve `ray.tune.report`, `get_checkpoint` and `get_context` inside an attempt.

They all go through one private variable of Ray's, which is set here and nowhere else.
"""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunekit.system.imports import when_imported
from tunekit.training.trial import Trial


def install(trial: Trial) -> None:
    session = _Session(trial)

    def patch() -> None:
        sys.modules["ray.train._internal.session"]._session = session  # type: ignore[attr-defined]
        # Ray's own `report` has dropped the older `tune.report(loss=...)`.
        sys.modules["ray.tune"].report = session.report  # type: ignore[attr-defined]

    when_imported("ray.tune", patch)


class _Session:
    world_rank = None  # How Ray tells a Tune function from a Train worker.
    experiment_name = "tunekit"

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._asked = False
        self._latest: Any = None
        self.trial_id = str(trial.id)
        self.trial_name = f"trial_{trial.id}"

    @property
    def trial_dir(self) -> str:
        return str(self._trial.dir)

    @property
    def trial_resources(self) -> Any:
        from ray.tune import PlacementGroupFactory

        job = self._trial._link.job
        return PlacementGroupFactory([{"CPU": job.threads, "GPU": int(job.gpu)}])

    @property
    def loaded_checkpoint(self) -> Any:
        from ray.tune import Checkpoint

        def remember(folder: Path) -> None:
            self._latest = Checkpoint.from_directory(folder)

        if not self._asked:
            self._asked = True
            self._trial._resume(remember)
        return self._latest

    def report(self, metrics: Mapping[str, Any] | None = None, *, checkpoint: Any = None, **named: Any) -> None:
        def copy(folder: Path) -> None:
            # A copy, not a link: callers delete their folder, or write over its files, once this returns.
            with checkpoint.as_directory() as source:
                shutil.copytree(source, folder, dirs_exist_ok=True)

        self._trial._report({**(metrics or {}), **named}, copy if checkpoint else None)

    def _get_or_create_inter_actor_queue(self) -> None:
        return None
