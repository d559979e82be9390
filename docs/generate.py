"""Write the parts of the manual that come from the experiment's model: `make docs`."""

import re
from pathlib import Path

from tunekit.cli.init import schema_text
from tunekit.experiment import document, validation
from tunekit.experiment.schema import json_schema, section_of
from tunekit.experiment.space import parsing

DOCS = Path(__file__).parent
KINDS = {
    "string": "text",
    "integer": "whole number",
    "number": "number",
    "boolean": "`true`, `false`",
    "array": "list",
    "object": "mapping",
}


def takes(field):
    """Other spellings of a word are left to the section on accepted forms."""
    if "anyOf" in field:
        return ", ".join(dict.fromkeys(filter(None, map(takes, field["anyOf"]))))
    if "title" in field or "$ref" in field:
        return field.get("title", "mapping")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{word}`" for word in field.get("enum", [field.get("const")]) if isinstance(word, str))
    kinds = field.get("type", "any")
    kinds = [] if "pattern" in field else kinds if isinstance(kinds, list) else [kinds]
    return ", ".join(KINDS.get(kind, kind) for kind in kinds if kind != "null")


def table(section):
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, field in section["properties"].items():
        default = field.get("default")
        shown = f"{default:g}" if isinstance(default, float) else str(default).lower()
        shown = "required" if key in section.get("required", []) else "" if default is None else f"`{shown}`"
        rows.append(f"| `{key}` | {takes(field)} | {shown} | {' '.join(field['description'].split())} |")
    return "\n".join(rows)


def keys():
    schema = json_schema()
    sections = {key: section for key, field in schema["properties"].items() if (section := section_of(field, schema))}
    return "\n\n".join([table(schema), *(f"### `{key}`\n\n{table(section)}" for key, section in sections.items())])


def limits():
    rows = {
        "Bytes in the file": document.LARGEST_FILE,
        "Keys and values as written": document.MOST_WRITTEN,
        "Values once aliases are expanded": document.MOST_VALUES,
        "Levels of nesting": document.DEEPEST_NESTING,
        "Hyperparameters": parsing.MOST_HYPERPARAMETERS,
        "Cells in a grid": validation.LARGEST_GRID,
    }
    return "\n".join(["| What | At most |", "|---|---|", *(f"| {what} | {most:,} |" for what, most in rows.items())])


def generated():
    """Each file, and the text that it should have."""
    page, parts = DOCS / "experiment-file.md", {"keys": keys(), "limits": limits()}
    marked = re.compile(r"(<!-- (\w+): written by make docs -->\n).*?(<!-- end -->)", re.DOTALL)
    text = marked.sub(lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}", page.read_text(encoding="utf-8"))
    return {page: text, DOCS / "experiment.schema.json": schema_text()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
