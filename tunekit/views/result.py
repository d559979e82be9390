"""Define the results that `tunekit.search` and `tunekit.load` return.

A table, plot or analysis imports its libraries only when it is first asked for, so that loading a result is quick.
"""

import copy
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.analysis.confirmation import confirmed_json
from tunekit.analysis.defaults import defaults_json
from tunekit.analysis.outlook import outlook_json
from tunekit.basics import spelling
from tunekit.basics.errors import InputError, TunekitError, refusal
from tunekit.basics.secrets import from_the_environment, masked
from tunekit.experiment.space.search_space import Space
from tunekit.model.events import Cause, CheckpointSaved, Position, State, Status
from tunekit.model.standing import Role
from tunekit.store.folder import pickle_file
from tunekit.store.remote import reading
from tunekit.store.view import SearchView
from tunekit.system.files import replace_file
from tunekit.training.state.framework_weights import load_framework_weights
from tunekit.training.state.objects import load_objects
from tunekit.views.rows import fields_of
from tunekit.views.summary import summary_text

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from tunekit.views.plots import Plots


class TrialResult:
    """One trial. `score`, `position`, `epoch` and `checkpoint` all belong to the report that gave its score."""

    id: int
    status: Status
    cause: Cause | None
    score: float | None
    position: Position | None
    epoch: int | None
    epochs: int
    parent: int | None
    length: int
    rank: int | None
    role: Role | None
    partial: bool
    dir: Path
    workdir: Path
    checkpoint: Path | str | None
    """A folder, or with `storage` its URI."""

    def __init__(self, view: SearchView, trial: int, space: Space | None = None) -> None:
        """Only the process that has searched passes a `space`. It alone gives a config's objects and loads pickles."""
        record = view.trial(trial)
        self._record = record
        self._folder = view.folder
        self._space = space
        self._config_seed = view.record.config_seed(record)
        # These two lines set the attributes that are declared above, to the values that `status --json` has.
        vars(self).update(fields_of(view.record.standing.rows[trial]))
        vars(self).update(view.places_of(record))
        self.mlflow_run_id = view.tracking.runs.get(trial)
        self.repeats = record.repeat_scores
        self.schedule = [{"position": at, "config": each.exact_config} for at, each in view.record.ancestry(record)]
        self.seed = record.seed
        self.summary = dict(record.summary)
        self.tradeoff = {name: record.metric(name) for name, _ in record.objective.tradeoff}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config as the training code got it, with its secrets and, in the process that searched, its objects."""
        record = self._record
        holds_objects = record.literal is None  # The journal has those only as text.
        if holds_objects and self._space and self._space.template:
            return self._space.config(record.draws, record.exact_config, self._config_seed)
        if holds_objects:
            message = f"outside the process that searched, objects in trial {self.id}'s config are text"
            warnings.warn(message, stacklevel=3)
        config = record.exact_config
        with suppress(InputError):  # Where its variable is not set, a secret stays `<env:NAME>`.
            config = from_the_environment(config)
        return self._with_pickled_objects("config", config)

    @cached_property
    def user_attrs(self) -> dict[str, Any]:
        """What an Optuna objective has set with `trial.set_user_attr`."""
        return self._with_pickled_objects("attr", copy.deepcopy(self._record.user_attrs))

    def _with_pickled_objects(self, kind: str, values: dict[str, Any]) -> dict[str, Any]:
        """Replace each value that an Optuna objective's trial has pickled with the object itself.

        A pickle can run any code. So only the process that has searched loads it, and any other warns.
        """
        for name in values:
            file = pickle_file(self.dir, f"{kind}.{name}")
            if not file.exists():
                continue
            if self._space:
                values[name] = pickle.loads(file.read_bytes())
            else:
                warnings.warn(f"`{name}` is text here; the object is pickled in {file}", stacklevel=4)
        return values

    def restore(self, *, epoch: int | None = None, **objects: Any) -> None:
        """Load the best epoch, or a saved `epoch`, into objects named as in `trial.epochs`.

        A trial that used the Lightning, Hugging Face or Keras callback has one such object, `model`.
        """
        with reading(self._folder.locate(self._checkpoint_of(epoch).path)) as folder:
            if "model" in objects and load_framework_weights(folder, objects["model"]):
                del objects["model"]
            load_objects(folder, objects)

    def _checkpoint_of(self, epoch: int | None) -> CheckpointSaved:
        """Return the checkpoint of this epoch, or by default of the score. If it is missing, name the nearest one."""
        record = self._record
        if epoch is None and record.best_checkpoint:
            return record.best_checkpoint
        # Of several checkpoints in one epoch, one that holds a score's state is sorted last, and so is taken.
        scored_last = sorted(record.checkpoints, key=lambda saved: saved.scored)
        by_epoch = {record.epoch_at(saved.position): saved for saved in scored_last}
        if epoch in by_epoch:
            return by_epoch[epoch]
        if not by_epoch:
            raise TunekitError(
                f"trial {self.id} has no checkpoint: it saved none, or is not among the `checkpoints.keep` best"
            )
        wanted = epoch or self.epoch or record.epochs
        nearest = min(by_epoch, key=lambda saved_epoch: abs(saved_epoch - wanted))
        raise TunekitError(
            f"trial {self.id} has no checkpoint from the run that scored epoch {wanted}; "
            f"the nearest saved epoch is {nearest}, which restore(epoch={nearest}, ...) loads"
        )

    def __repr__(self) -> str:
        config = masked(self._record.config)
        return f"TrialResult(id={self.id}, {self.status}, score={self.score}, epoch={self.epoch}, config={config})"


class Result:
    """A search as it stood when it was loaded."""

    def __init__(
        self,
        view: SearchView,
        confirm: "Callable[[Any, int, int, bool], Result] | None" = None,
        space: Space | None = None,
    ) -> None:
        """`confirm` runs a confirmation. It is passed in, since views know nothing of how a search is run."""
        record = view.record
        self._view = view
        self._record = record
        self._confirm = confirm
        self._space = space
        self.name = record.name
        self.folder: Path = view.folder.path
        self.state: State = record.state
        self.reason = record.reason
        self.message = record.message

    @cached_property
    def best(self) -> TrialResult | None:
        """The winner, or `None` if no trial has a usable score and meets the constraints."""
        best = self._record.best
        return self.trial(best.id) if best else None

    def trial(self, trial: int) -> TrialResult:
        """Return the trial with this id."""
        return TrialResult(self._view, trial, self._space)

    def confirm(self, trainable: Any = None, *, top: int = 3, seeds: int = 5, quiet: bool = False) -> "Result":
        """Run the finalists again on fresh seeds, and return the result after that.

        A result from `load` needs `trainable` if that is a function from a notebook or script.
        """
        assert self._confirm
        return self._confirm(trainable, top, seeds, quiet)

    @cached_property
    def trials(self) -> "pd.DataFrame":
        """A row per trial, with its config under `config.` and its summary metrics under `summary.`."""
        from tunekit.views import tables

        return tables.trials(self._record)

    @cached_property
    def history(self) -> "pd.DataFrame":
        """A row per report of each trial, with a column per metric."""
        from tunekit.views import tables

        return tables.history(self._record)

    @cached_property
    def incidents(self) -> "pd.DataFrame":
        """A row per incident."""
        from tunekit.views import tables

        return tables.incidents(self._record)

    @cached_property
    def confirmed(self) -> list[dict[str, Any]]:
        """The confirmed finalists, best first, each with its `trial`, `config`, `scores`, `mean` and `interval`."""
        return confirmed_json(self._record)

    @cached_property
    def defaults(self) -> dict[str, Any] | None:
        """The `trial` and `score` of the defaults, the winner's `gain` over them, and its 95% `interval`."""
        return defaults_json(self._record)

    @cached_property
    def outlook(self) -> dict[str, Any] | None:
        """The `gain` to expect from doubling the search and its 80% `interval`, or `None` if it is too early."""
        return outlook_json(self._record)

    @cached_property
    def front(self) -> list[TrialResult]:
        """The trials that no other beats on the objective and on every `tradeoff` metric, best score first."""
        return [self.trial(trial.id) for trial in self._record.standing.front]

    @cached_property
    def importances(self) -> "pd.Series[float]":
        """The share of the scores' variance that each hyperparameter explains, if the data can tell."""
        import pandas as pd

        from tunekit.analysis.importances import importances_of

        return pd.Series(importances_of(self._record).shares, dtype=float, name="importance")

    @cached_property
    @spelling.for_python()
    def advice(self) -> list[str]:
        """What to try next, with the evidence."""
        from tunekit.analysis.advice import advice_for

        return advice_for(self._view)

    @cached_property
    def plot(self) -> "Plots":
        """The plots, such as `curves()`, `progress()`, `parallel()`, `slices()`, `importances()` and `timeline()`."""
        from tunekit.views.plots import Plots

        return Plots(self._record)

    def to_optuna(self) -> "optuna.Study":
        """Return the search as an Optuna study in memory, with the same trial numbers."""
        from tunekit.views.study import to_study

        return to_study(self._record)

    @spelling.for_python()
    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the HTML report, by default as `report.html` in the search folder, and return its path."""
        from tunekit.views.pages import report_html

        file = Path(path).expanduser() if path else self.folder
        if file.is_dir():
            file /= "report.html"
        with _refusing_if_unwritable(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, report_html(self._view).encode())
        return file

    def export(self, folder: str | os.PathLike[str], format: str = "csv") -> list[Path]:
        """Write `trials`, `history` and `incidents` into a folder, as `csv` or `parquet`."""
        from tunekit.views.export import export

        with _refusing_if_unwritable(Path(folder)):
            return export(self._record, Path(folder).expanduser(), format)

    @spelling.for_python()
    def __repr__(self) -> str:
        return summary_text(self._view)

    @spelling.for_python()
    def _repr_html_(self) -> str:
        from tunekit.views.pages import panel_html

        return panel_html(self._view)


@contextmanager
def _refusing_if_unwritable(path: Path) -> Iterator[None]:
    """Turn an error of the disk into one that tells the user to choose another place."""
    try:
        yield
    except OSError as error:
        raise refusal(f"cannot write {path}: {error.strerror or error}", "choose another place") from None
