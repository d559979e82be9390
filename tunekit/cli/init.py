"""`tunekit init` and `schema`."""

import io
import json
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ruamel.yaml import YAML

from tunekit.analysis.wording import harmless, shown_path
from tunekit.basics.errors import InputError, refusal
from tunekit.experiment.experiment import located
from tunekit.experiment.reader import read_document
from tunekit.experiment.schema import json_schema
from tunekit.importers.wandb_sweep import Conversion

_STARTER = ("exp.yaml", "train.py")
_SCHEMA = "experiment.schema.json"
_HOW_TO_REPORT = (
    "the program: it must take its values from its arguments, as wandb.config does not get them, and "
    "`print(json.dumps(metrics))` beside `wandb.log(metrics)`, which tunekit does not see"
)


def write_starter(folder: Path) -> None:
    _write(folder, {name: files(__package__).joinpath("templates", name).read_text() for name in _STARTER})


def convert_sweep(sweep: Path, folder: Path) -> None:
    document = read_document(sweep)
    if document.problems:
        raise InputError(*document.problems)
    try:
        conversion = Conversion(document.value)
    except InputError as error:
        raise InputError(*(located(problem, document.places) for problem in error.problems)) from None
    remarks = [" ".join(harmless(remark).split()) for remark in (*conversion.remarks, _HOW_TO_REPORT)]
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output, yaml.width = None, False, 120  # type: ignore[assignment]
    text.writelines(f"# {line}\n" for line in (f"yaml-language-server: $schema={_SCHEMA}", *remarks))
    yaml.dump(conversion.experiment, text)
    _write(folder, {"exp.yaml": text.getvalue()}, remarks)


def _write(folder: Path, texts: dict[str, str], remarks: Sequence[str] = ()) -> None:
    if taken := [shown_path(folder / name) for name in texts if os.path.lexists(folder / name)]:
        message = f"{' and '.join(taken)} already {'exist' if taken[1:] else 'exists'}, so nothing was written"
        raise refusal(message, "name a new folder, like `tunekit init first-search`")
    if not os.path.lexists(folder / _SCHEMA):
        texts[_SCHEMA] = schema_text()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
            print(f"wrote {shown_path(folder / name)}")
    except OSError as error:
        raise refusal(f"cannot write to {shown_path(folder)}: {error.strerror}", "name another folder") from None
    if remarks:
        print("\nTo check:", *remarks, sep="\n  ")
    experiment = shown_path(folder / "exp.yaml")
    print(f"\nNext:\n  tunekit check {experiment}\n  tunekit search {experiment}")


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"
