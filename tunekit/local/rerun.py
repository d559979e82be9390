"""Repeat one trial in the foreground, in a folder of its own, with the watchdog's limits lifted."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import cloudpickle

from tunekit.basics.secrets import from_the_environment
from tunekit.experiment.settings import Watchdog
from tunekit.local.single_trial import SingleTrial
from tunekit.model.events import Event
from tunekit.model.origin import Origin
from tunekit.model.trial_record import TrialRecord
from tunekit.planning import build, recorded
from tunekit.protocol.plan import Assignment
from tunekit.protocol.uplink import Uplink
from tunekit.store.view import SearchView
from tunekit.supervision.folder.working_folder import with_a_survey

_A_WEEK = 7 * 86400.0


def rerun(view: SearchView, trial: TrialRecord, root: Path | None, on_event: Callable[[Event], None]) -> TrialRecord:
    """Run a recorded trial again from the start, with its config and seed, and return what it did this time.

    The limits are lifted so that a debugger may hold the trial. A pruned trial stops where it was pruned. `root` is the
    experiment file's folder, if that was named.
    """
    experiment = recorded.of_one_trial(view, trial, root=root, checkpoints=True, storage=None, mlflow=True)
    plan = build.with_first_seed(with_a_survey(build.make_plan(experiment)), view.record)
    limits: dict[str, Any] = dict.fromkeys(("startup", "hang", "stale", "shutdown"), _A_WEEK)
    watchdog = Watchdog(retries=0, nan_grace=view.record.experiment["watchdog"]["nan_grace"], **limits)
    record = TrialRecord(trial.id, trial.objective, trial.config, trial.draws, trial.seed, trial.unit)
    record.proposal, record.length = trial.proposal, trial.length
    record.origin = Origin(repeat=trial.origin.repeat)
    record.pruned_at = trial.position if trial.status == "pruned" else None
    plan = plan.with_rules(watchdog=watchdog, interval=None).with_placement(echo=True)
    # An Optuna objective takes no config. It asks for its values, and gets those in the record.
    config = {} if view.record.suggested else from_the_environment(trial.exact_config)
    with closing(SingleTrial(plan, Assignment(record, cloudpickle.dumps(config)), Uplink())) as single:
        single.run(on_event)
    return record
