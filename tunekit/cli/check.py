"""Carry out `tunekit check`: print the experiment with its defaults, and then each finding as it comes."""

import shlex
import signal
import textwrap
from dataclasses import asdict
from pathlib import Path

from tunekit.analysis.wording import shown_path
from tunekit.basics.secrets import masked, masked_source, masked_text, secrets_in
from tunekit.basics.values import plain
from tunekit.cli.output import say, yaml_text
from tunekit.cli.signals import exit_status_after
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.experiment.schema import as_written
from tunekit.local.check import Check
from tunekit.planning import build
from tunekit.planning.provenance import without_the_webhook
from tunekit.store.folder import SearchFolder
from tunekit.tracking.target import Target

_MARGIN = 21


def run_check(file: Path, assignments: list[str]) -> int:
    """Check the experiment, and return the exit status."""
    experiment = read_experiment(file, assignments)
    check = Check(experiment)
    secrets = set(secrets_in(build.describe(experiment)))
    received_signals: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received_signals.append(number)
        check.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    say(masked_source(_with_all_defaults(experiment), secrets))
    try:
        failed_topics = _run_and_print(check, secrets)
    except KeyboardInterrupt:  # A check that was stopped raises this.
        return exit_status_after(received_signals[0])
    if failed_topics:
        say(f"\nThe check failed: {', '.join(failed_topics)}.")
        return 1
    say(f"\nReady for: {_search_command(file, assignments, experiment, secrets)}")
    return 0


def _run_and_print(check: Check, secrets: set[str]) -> list[str]:
    """Print each remark of the check, with its verdict and topic in the margin. Return the topics that failed."""
    failed_topics = []
    for remark in check.run():
        margin = f"{remark.verdict:<9}{remark.topic}".ljust(_MARGIN)
        text = textwrap.indent(masked_text(remark.text, secrets), " " * _MARGIN).lstrip()
        say(margin + text)
        if remark.verdict == "failed":
            failed_topics.append(remark.topic)
    return failed_topics


def _search_command(file: Path, assignments: list[str], experiment: Experiment, secrets: set[str]) -> str:
    """Return the command that runs what was checked, without the secrets in its `--set` options."""
    command = f"tunekit search {shown_path(file)}"
    for assignment in assignments:
        shown = without_the_webhook(masked_source(assignment, secrets), experiment)
        command += f" --set {shlex.quote(shown)}"
    return command


def _with_all_defaults(experiment: Experiment) -> str:
    """Return the experiment as YAML with every default spelt out, so that the user sees what a search would use."""
    described = build.describe(experiment)
    if target := Target.of(described, SearchFolder(experiment.folder)):
        described["mlflow"] = asdict(target)
    written = as_written(described | {"output": str(experiment.folder), "space": plain(experiment.space)})
    return yaml_text(masked(written), width=1000)
