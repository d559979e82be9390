"""Read the best configs of an Optuna study, for a warm start. The study itself is never changed."""

from pathlib import Path
from typing import Any

from tunekit.basics.errors import refusal, suggest

MOST_CONFIGS = 10
_SQLITE = "sqlite:///"


def configs_in_database(url: str, root: Path) -> list[dict[str, Any]]:
    """Return the best configs of the study at a URL like `sqlite:///study.db#NAME`. The database is only read."""
    import optuna

    path, _, wanted = url.removeprefix(_SQLITE).partition("#")
    file = (root / path).resolve()
    if not url.startswith(_SQLITE) or not file.is_file():
        raise refusal("names no SQLite file", "write it like sqlite:///study.db, or in Python pass the Study itself")
    try:
        storage = optuna.storages.RDBStorage(f"{_SQLITE}{file.as_uri()}?mode=ro&uri=true", skip_table_creation=True)
        names = optuna.get_all_study_names(storage)
    except Exception as error:  # noqa: BLE001 - SQLAlchemy, Alembic and Optuna each have errors of their own
        fix = "name a database of Optuna's; `optuna storage upgrade` converts an old one"
        raise refusal(f"cannot read {file}: {str(error.__cause__ or error).splitlines()[0]}", fix) from None
    return ranked_configs(optuna.load_study(study_name=_study_name(wanted, names, file), storage=storage))


def _study_name(wanted: str, names: list[str], file: Path) -> str:
    """Return the name of the study to read. The URL need not give one if the database has only one study."""
    if wanted in names:
        return wanted
    fix = f"end it in #NAME: {suggest(wanted, names)}"
    if wanted:
        raise refusal(f"{file} has no study `{wanted}`", fix)
    if len(names) != 1:
        raise refusal(f"{file} has {len(names)} studies", fix)
    return names[0]


def ranked_configs(study: Any) -> list[dict[str, Any]]:
    """Return the configs of the study's best completed trials that meet its constraints, best first.

    Of a study with several objectives, the Pareto front is taken, and ranked by the first objective. A warm start tries
    these first.
    """
    if len(study.directions) > 1:
        trials = study.best_trials
    else:
        trials = [trial for trial in study.trials if trial.state.name == "COMPLETE"]
    is_maximized = study.directions[0].name == "MAXIMIZE"
    ranked = sorted(filter(_is_feasible, trials), key=lambda trial: trial.values[0], reverse=is_maximized)
    return [trial.params for trial in ranked[:MOST_CONFIGS]]


def _is_feasible(trial: Any) -> bool:
    """Tell whether an Optuna trial meets its constraints. Optuna records a broken one as a number above 0."""
    # Optuna 5 names each constraint, and gives those of older studies in the same way.
    values = trial.constraints.values() if hasattr(trial, "constraints") else trial.system_attrs.get("constraints")
    return all(value <= 0 for value in values or ())


class GivenStudy(str):
    """This stands for a `Study` object in `warm_start`.

    To the journal it is only a text, but it carries the configs.
    """

    configs: list[dict[str, Any]]

    @classmethod
    def of(cls, study: Any) -> "GivenStudy":
        """Return a text that names the study, with the study's best configs attached."""
        given = cls(f"the study {study.study_name}")
        given.configs = ranked_configs(study)
        return given
