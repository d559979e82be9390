"""The few lines that say how a search stands or ended."""

from collections.abc import Iterator

from tunekit.review import wording
from tunekit.review.snapshot import Snapshot
from tunekit.review.wording import number, shown_path
from tunekit.spec.units import count, format_duration
from tunekit.store.records import TrialRecord
from tunekit.store.remote import Remote


def summary_text(snapshot: Snapshot) -> str:
    rows = [f"  {label:<11}{text}" for label, text in summary_rows(snapshot)]
    return wording.harmless("\n".join([state_line(snapshot), *rows]))


def state_line(snapshot: Snapshot) -> str:
    record = snapshot.record
    if record.state == "running":
        return f"search {record.name} is running, for {format_duration(record.spent)} so far"
    verb = "finished" if record.state == "finished" else f"was {record.state}"
    return f"search {record.name} {verb} after {format_duration(record.spent)}: {record.message}"


def summary_rows(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    record, best = snapshot.record, snapshot.record.best
    folder = shown_path(snapshot.folder.path)
    if best:
        yield from _best_rows(snapshot, best)
    else:
        yield "best", "none yet" if record.state == "running" else "none: no trial has a usable score"
    yield from _better_failures(snapshot)
    yield "trials", wording.status_counts(record)
    run, saved = wording.epochs_run_and_saved(record)
    scheduler = record.experiment.get("scheduler", {}).get("type")
    saving = (
        f"; {'ASHA' if scheduler == 'asha' else 'pruning'} saved {saved:,} ({saved / (run + saved):.0%})"
        if saved
        else ""
    )
    yield "epochs", f"{run:,} run{saving}"
    if incidents := sum(len(trial.incidents) for trial in record.trials.values()):
        yield "incidents", f"{incidents} · tunekit explain {folder}"
    if snapshot.uses_mlflow:
        yield "MLflow", _mlflow_line(snapshot)
    if record.state in ("interrupted", "aborted"):
        failed = any(trial.status == "failed" for trial in record.trials.values())
        yield "resume", "run the same command again" + (", with --retry-failed after a fix" if failed else "")


def _best_rows(snapshot: Snapshot, best: TrialRecord) -> Iterator[tuple[str, str]]:
    record = snapshot.record
    yield (
        "best",
        f"trial {best.id}, {record.objective.metric} {number(best.score)} at epoch {best.best_epoch}",
    )
    if config := wording.config_line(record, best):
        yield "config", config
    if best.summary:
        yield "summary", wording.pairs(best.summary)
    if best.best_checkpoint:
        place = snapshot.folder.locate(best.best_checkpoint.path)
        yield "checkpoint", place.uri if isinstance(place, Remote) else shown_path(place)
    elif best.checkpoints:
        epochs = ", ".join(str(saved.epoch) for saved in best.checkpoints)
        yield "checkpoint", f"none for epoch {best.best_epoch}; saved: epoch {epochs}"


def _better_failures(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    record, loss = snapshot.record, snapshot.record.objective.loss
    best = record.best.score if record.best else None
    better = [
        (loss(trial.score), trial.id)
        for trial in record.trials.values()
        if trial.status == "failed" and trial.score is not None and (best is None or loss(trial.score) < loss(best))
    ]
    if better:
        trial = record.trials[min(better)[1]]
        others = f", as did {count(len(better) - 1, 'other')}" if len(better) > 1 else ""
        yield (
            "note",
            f"trial {trial.id} had a better score, {number(trial.score)}, but failed ({trial.cause}){others}",
        )


def _mlflow_line(snapshot: Snapshot) -> str:
    tracking, folder = snapshot.tracking, shown_path(snapshot.folder.path)
    trouble = f" ({tracking.error})" if tracking.error else ""
    if snapshot.record.state == "running":
        return f"lags by {format_duration(snapshot.mlflow_lag)}{trouble}"
    if not snapshot.mlflow_is_complete:
        return f"lags by {format_duration(snapshot.mlflow_lag)}{trouble}; catch up with: tunekit sync {folder}"
    return f"tunekit ui {folder}"
