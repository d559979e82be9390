"""An attempt's process, from its first line to its exit."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

from tunekit.basics.errors import nearest
from tunekit.basics.values import flatten
from tunekit.entry.forms import runner_for
from tunekit.entry.loading import load_code, load_pickled
from tunekit.entry.visible_gpus import warning_of_other_gpus
from tunekit.integrations.ray import trainables
from tunekit.protocol.attempt import Explanation, Loaded, Raised, Returned
from tunekit.training.ending import describe, exit_quickly
from tunekit.training.link import Link, StopTrial
from tunekit.training.session import Session
from tunekit.training.setup import begin_session
from tunekit.training.state.randomness import seed_everything
from tunekit.watchdog.diagnoses import Diagnosis


def run_attempt(load: Callable[[Session], Any] = lambda session: load_code(session.job.code)) -> NoReturn:
    """Run the training code, tell the supervisor how it ended, and exit."""
    link = Link()
    try:
        outcome = _train(link, load)
        link.stopping = True
        # A process that the training code forked can get here too, and must not report the trial's outcome.
        if os.getpid() == link.pid:
            link.tell(outcome)
    except StopTrial:
        outcome = Returned()
    exit_quickly(int(isinstance(outcome, Raised)))


def _train(link: Link, load: Callable[[Session], Any]) -> Returned | Raised:
    """Load the code and run it, and turn any way in which it ends into the message that says so."""
    try:
        _load_and_run(link, load)
    except StopTrial:
        pass
    except SystemExit as error:
        if error.code not in (0, None):
            return describe(error)
    except BaseException as error:  # noqa: BLE001 - becomes the trial's incident
        return describe(error)
    return Returned()


def _load_and_run(link: Link, load: Callable[[Session], Any]) -> None:
    """Run the code with its config. A job that only loads it, before a search, tells what it has found instead."""
    session = begin_session(link)
    with warning_of_other_gpus(link):
        trainable = load(session)
    job = link.job  # A fork of the code server has another job after the load than before it.
    config = load_pickled(job.config)
    parameters = load_pickled(job.parameters) if job.parameters else {}
    # A job that only loads is given several configs.
    has_a_config = any(config) if job.only_load else bool(config)
    # An Optuna objective asks for its values, so it has no config, and its score is the last one, which it returns.
    run = runner_for(trainable, parameters, may_be_an_objective=not has_a_config and job.rule == "last")
    if job.only_load:
        link.tell(Loaded(trainables.is_rllib(trainable), trainables.largest_request(trainable, config)))
        return
    seed_everything(job.seed)
    try:
        with warning_of_other_gpus(link):
            run(config, session)
    except KeyError as error:
        _suggest_a_key(error, config)
        raise


def _suggest_a_key(error: KeyError, config: dict[str, Any]) -> None:
    """Add a hint to a `KeyError` whose key is nearly one of the config's, as after a typing mistake."""
    names = {name for dotted in flatten(config) for name in dotted.split(".")}
    key = str(error.args[0]) if error.args else ""
    if key not in names and (match := nearest(key, names)):
        Explanation(Diagnosis(f"This trial's config has no `{key}`: did you mean `{match}`?")).on(error)


main = run_attempt
"""A spawned attempt begins here, as `python_command` calls each module's `main`."""
