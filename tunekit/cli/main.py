"""Declare the commands and their options. A command's docstring is its help text.

Each command imports what it needs only when it runs, so that `--help` is quick.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import tunekit
from tunekit.basics.errors import InputError, TunekitError

app = typer.Typer(
    help=tunekit.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_TRIAL = "A trial's number, or `best`."
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The search folder, or its experiment file.")]
File = Annotated[Path, typer.Argument(metavar="FILE", help="The experiment file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as trials=100 or watchdog.hang=5m."),
]


def _show_version(wanted: bool) -> None:
    """Print the version and exit, if `--version` was given. Typer calls this either way."""
    if wanted:
        print(f"tunekit {tunekit.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass  # This function exists only to declare the options that come before a command.


class _EndsInAProgram(TyperCommand):
    """Keeps the words after `--` apart, so that the first of them is not taken for the optional folder."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            own = args.index("--")
            args, ctx.meta["program"] = args[:own], args[own + 1 :]
        return super().parse_args(ctx, args)


@app.command(cls=_EndsInAProgram)
def init(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="[DIR] [-- COMMAND...]", help="Where the files go.")] = Path(),
    sweep: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="A sweep of W&B's or Hydra's.")] = None,
    time: Annotated[str, typer.Option("--time", metavar="TIME", help="How long the command may run.")] = "3m",
) -> None:
    """Write an experiment for a command, which is run briefly, or from a sweep; or else a starter project.

    For example: tunekit init -- python train.py --data x. Nothing is overwritten.
    """
    from tunekit.cli.init import initialize

    initialize(folder, context.meta.get("program"), sweep, time)


@app.command()
def check(file: File, assignments: Assignments = None) -> None:
    """Validate, preview configs and cost, and run one trial to its first score. Nothing is kept."""
    from tunekit.cli.check import run_check

    raise typer.Exit(run_check(file, assignments or []))


@app.command()
def search(
    file: File,
    assignments: Assignments = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The search folder.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Move the old folder aside and start anew.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the failed trials again.")] = False,
    code: Annotated[
        str | None,
        typer.Option(metavar="old|new", help="After an edit: resume with the stored code, or with the files."),
    ] = None,
) -> None:
    """Run a search. Run again, it resumes; with a larger budget, it extends."""
    from tunekit.cli.search import run_search

    raise typer.Exit(run_search(file, assignments or [], output, fresh, retry_failed, code))


@app.command()
def status(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Follow a running search until it ends.")] = False,
) -> None:
    """Show the state and leaderboard of a live or ended search."""
    from tunekit.cli.status import show_status, watch_status

    if watch:
        watch_status(folder, as_json)
    else:
        show_status(folder, as_json)


@app.command()
def explain(folder: Folder, trial: Annotated[str | None, typer.Argument(help=_TRIAL)] = None) -> None:
    """Say why trials failed or are silent now: cause, stuck line, evidence and fix."""
    from tunekit.cli.explain import show_explanation

    show_explanation(folder, trial)


@app.command()
def rerun(folder: Folder, trial: Annotated[str, typer.Argument(help=_TRIAL)]) -> None:
    """Repeat one trial in the foreground, where breakpoint() works. The search's record stays as it is."""
    from tunekit.cli.rerun import rerun_trial

    raise typer.Exit(rerun_trial(folder, trial))


@app.command()
def report(
    folder: Folder,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: report.html in DIR.")] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Also write the tables as CSV, beside the report.")] = False,
    parquet: Annotated[bool, typer.Option("--parquet", help="Also write them as Parquet.")] = False,
) -> None:
    """Write one HTML file with the result, plots and incidents."""
    from tunekit.cli.report import write_report

    write_report(folder, output, csv, parquet)


@app.command()
def ui(
    folder: Folder,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or any free one.")] = None,
) -> None:
    """Serve the MLflow UI on loopback, and print the link to this search's leaderboard."""
    from tunekit.cli.ui import serve_ui

    serve_ui(folder, port)


@app.command()
def stop(folder: Folder, trial: Annotated[int | None, typer.Argument(help="End only this trial.")] = None) -> None:
    """Stop a running search gracefully, so that it can be resumed; or end one trial, which counts as pruned."""
    from tunekit.cli.steer import stop_search, stop_trial

    if trial is None:
        stop_search(folder)
    else:
        stop_trial(folder, trial)


@app.command()
def add(folder: Folder, values: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...")]) -> None:
    """Queue a config, live or for the next resume. Hyperparameters that it leaves out are sampled."""
    from tunekit.cli.steer import add_config

    add_config(folder, values)


@app.command("set")
def set_(folder: Folder, values: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...")]) -> None:
    """Change the budget, `concurrency` or `watchdog` of a running search."""
    from tunekit.cli.steer import set_values

    set_values(folder, values)


@app.command()
def confirm(
    folder: Folder,
    top: Annotated[int, typer.Option(min=1, help="How many of the best trials.")] = 3,
    seeds: Annotated[int, typer.Option(min=2, help="Fresh seeds for each.")] = 5,
) -> None:
    """Run the finalists of an ended search again on fresh seeds. The best mean wins."""
    from tunekit.cli.search import confirm_search

    raise typer.Exit(confirm_search(folder, top, seeds))


@app.command()
def retrain(
    folder: Folder,
    trial: Annotated[str, typer.Argument(help=_TRIAL)] = "best",
    assignments: Assignments = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: beside DIR.")] = None,
    code: Annotated[
        str | None,
        typer.Option(metavar="old|new", help="After an edit: run the stored code, as by default, or the files."),
    ] = None,
) -> None:
    """Train one config from the start, as a search of one trial."""
    from tunekit.cli.search import retrain_trial

    raise typer.Exit(retrain_trial(folder, trial, assignments or [], output, code))


@app.command()
def best(
    folder: Folder,
    trial: Annotated[str, typer.Argument(help=_TRIAL)] = "best",
    format: Annotated[str, typer.Option(metavar="yaml|json|command")] = "yaml",
) -> None:
    """Print a trial's exact config, or a command line that trains it. Secrets are masked, except into a file."""
    from tunekit.cli.best import print_best

    print_best(folder, trial, format)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Searches, or a folder of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Set searches side by side: their winners, their cost and what differs."""
    from tunekit.cli.compare import compare_searches

    compare_searches(folders, as_json)


@app.command()
def clean(
    folder: Folder,
    keep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: `checkpoints.keep`.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Without this, it only lists them.")] = False,
) -> None:
    """Free the files of all but the best trials, and those that a resume needs."""
    from tunekit.cli.clean import clean_search

    clean_search(folder, keep, removes=yes)


@app.command()
def worker(
    folder: Folder,
    cpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: all that it may use.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, metavar="N", help="Default: all that it sees.")] = None,
    wait: Annotated[str, typer.Option(metavar="TIME", help="For the search to start, or to be resumed.")] = "30m",
    launch: Annotated[str, typer.Option(metavar="NAME", help="A search sets this when it launches the worker.")] = "",
) -> None:
    """Run trials on this machine for a search with `ray: {workers: true}`, until that ends."""
    from tunekit.cli.worker import run_worker

    raise typer.Exit(run_worker(folder, cpus, gpus, wait, launch))


@app.command()
def sync(
    folder: Folder,
    uri: Annotated[str | None, typer.Option(help="Another tracking URI than the search's.")] = None,
) -> None:
    """Bring MLflow up to date with the journal."""
    from tunekit.cli.sync import sync_search

    sync_search(folder, uri)


@app.command()
def schema() -> None:
    """Print the experiment file's JSON Schema, for editors."""
    from tunekit.cli.init import schema_text

    print(schema_text(), end="")


def main() -> None:
    """Run the command. An error that the user can act on is printed without a traceback, and bad input exits with 2."""
    _fill_closed_streams()
    try:
        app(prog_name="tunekit")
    except InputError as error:
        _exit_with_errors(error.problems, status=2)
    except TunekitError as error:
        _exit_with_errors([error], status=1)


def _fill_closed_streams() -> None:
    """Open /dev/null in place of any standard stream that is closed.

    Otherwise a socket could get the descriptor 0, 1 or 2, and a child process would replace it with its own stream.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)  # This always takes the lowest number that is free.
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def _exit_with_errors(problems: Iterable[object], status: int) -> NoReturn:
    from tunekit.analysis.wording import harmless

    for problem in problems:
        print(harmless(f"error: {problem}"), file=sys.stderr)
    sys.exit(status)
