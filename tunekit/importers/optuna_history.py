"""The best configs of an Optuna study, for a warm start."""

from pathlib import Path
from typing import Any

from tunekit.basics.errors import refusal, suggest

MOST_CONFIGS = 10
_SQLITE = "sqlite:///"


def configs_in_database(url: str, root: Path) -> list[dict[str, Any]]:
    """`url` may end in `#NAME`. The database is only read."""
    import optuna

    path, _, name = url.removeprefix(_SQLITE).partition("#")
    if not url.startswith(_SQLITE) or not (file := (root / path).resolve()).is_file():
        raise refusal("names no SQLite file", "write it like sqlite:///study.db, or in Python pass the Study itself")
    try:
        storage = optuna.storages.RDBStorage(f"{_SQLITE}{file.as_uri()}?mode=ro&uri=true", skip_table_creation=True)
        names = optuna.get_all_study_names(storage)
    except Exception as error:  # noqa: BLE001 - SQLAlchemy, Alembic and Optuna each have errors of their own
        fix = "name a database of Optuna's; `optuna storage upgrade` converts an old one"
        raise refusal(f"cannot read {file}: {str(error.__cause__ or error).splitlines()[0]}", fix) from None
    if name not in names and (name or len(names) != 1):
        raise refusal(
            f"{file} has no study `{name}`" if name else f"{file} has {len(names)} studies",
            f"end it in #NAME: {suggest(name, names)}",
        )
    return ranked_configs(optuna.load_study(study_name=name or names[0], storage=storage))


def ranked_configs(study: Any) -> list[dict[str, Any]]:
    """Of its completed trials that meet its constraints. With several objectives, of its Pareto front."""
    trials = study.best_trials if study.directions[1:] else [t for t in study.trials if t.state.name == "COMPLETE"]
    feasible = (trial for trial in trials if max(trial.system_attrs.get("constraints") or [0]) <= 0)
    ranked = sorted(feasible, key=lambda trial: trial.values[0], reverse=study.directions[0].name == "MAXIMIZE")
    return [trial.params for trial in ranked[:MOST_CONFIGS]]


class GivenStudy(str):
    """A `Study` from Python. To the journal it is only its name."""

    configs: list[dict[str, Any]]

    @classmethod
    def of(cls, study: Any) -> "GivenStudy":
        given = cls(f"the study {study.study_name}")
        given.configs = ranked_configs(study)
        return given
