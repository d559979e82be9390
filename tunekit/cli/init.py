"""`tunekit init` and `schema`."""

import json
import os
from importlib.resources import files
from pathlib import Path

from tunekit.review.wording import shown_path
from tunekit.spec.errors import refusal
from tunekit.spec.schema import json_schema

_STARTER = ("exp.yaml", "train.py")
_SCHEMA = "experiment.schema.json"


def write_starter(folder: Path) -> None:
    if taken := [shown_path(folder / name) for name in _STARTER if os.path.lexists(folder / name)]:
        message = f"{' and '.join(taken)} already {'exist' if taken[1:] else 'exists'}, so nothing was written"
        raise refusal(message, "name a new folder, like `tunekit init first-search`")
    texts = {name: files(__package__).joinpath("templates", name).read_text() for name in _STARTER}
    if not os.path.lexists(folder / _SCHEMA):
        texts[_SCHEMA] = schema_text()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x") as file:
                file.write(text)
            print(f"wrote {shown_path(folder / name)}")
    except OSError as error:
        raise refusal(f"cannot write to {shown_path(folder)}: {error.strerror}", "name another folder") from None
    experiment = shown_path(folder / "exp.yaml")
    print(f"\nNext:\n  tunekit check {experiment}\n  tunekit search {experiment}")


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"
