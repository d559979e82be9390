"""`tunekit set`."""

from pathlib import Path

from tunekit.review.view import find_folder
from tunekit.spec.document import parse_document
from tunekit.spec.errors import refusal
from tunekit.spec.values import flatten
from tunekit.store import requests


def set_values(path: Path, assignments: list[str]) -> None:
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise refusal(f"{assignment!r} is not KEY=VALUE", "write it like trials=100 or watchdog.hang=5m")
        values[key.strip()] = parse_document(text, assignment).value
    print(requests.send(find_folder(path), "set", flatten(values)))
