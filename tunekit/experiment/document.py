"""Read YAML 1.2 into plain values, and remember the line of every key.

ruamel.yaml only parses the text into nodes. The values are built here, so no tag can construct an object. There are
limits on size and depth, so that a runaway file is refused at once.
"""

import json
import re
import warnings
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from tunekit.basics.errors import InputError, KeyPath, Problem, refusal

LARGEST_FILE = 100_000
DEEPEST_NESTING = 32
MOST_WRITTEN = 4_000
MOST_VALUES = 20_000

_MOST_PROBLEMS = 100
_TAG_PREFIX = "tag:yaml.org,2002:"
_INT_TAG, _MERGE_TAG = f"{_TAG_PREFIX}int", f"{_TAG_PREFIX}merge"
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}


@dataclass
class Document:
    value: Any = None
    text: str = ""
    places: dict[KeyPath, str] = field(default_factory=dict)
    """Where each key was written, such as `exp.yaml:12`."""
    problems: list[Problem] = field(default_factory=list)
    """The problems that leave the rest of the document readable. Any other is raised."""


def decode(data: bytes, source: str) -> str:
    """Return a file's text, be it in UTF-8, UTF-16 or UTF-32. Any other is refused with the line of the bad byte."""
    try:
        return data.decode(json.detect_encoding(data))  # YAML has JSON's encodings, and tells them apart as JSON does.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(Problem((), "is not Unicode text", "save it as UTF-8", f"{source}:{line}")) from None


def parse_document(text: str, source: str) -> Document:
    """Return the one YAML document in the text. `source` names the text in the places of keys and problems."""
    text = re.sub(r"\r\n?", "\n", text)
    document = Document(text=text, places={(): source})
    roots = _parse_nodes(text, source)
    if len(roots) > 1:
        raise InputError(Problem((), "a second document starts here", "remove it", _place_of(roots[1], source)))
    if roots:
        document.value = _ValueBuilder(document, source).build(roots[0], ())
    return document


def _parse_nodes(text: str, source: str) -> list[Node]:
    """Return the root node of each document in the text that is not empty. Every error becomes an `InputError`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Scanner = _CountingComposer, _ShallowScanner
    try:
        with warnings.catch_warnings(action="ignore"):  # ruamel warns of reused anchors, which YAML allows.
            return [node for node in yaml.compose_all(text) if node.value != ""]
    except RecursionError:
        raise _too_deep(source) from None
    except InputError as error:
        raise InputError(replace(error.problems[0], place=source)) from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise InputError(_syntax_problem(error, text, source)) from None


class _CountingComposer(Composer):
    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse a file as soon as it has too many nodes. Parsing is too slow to count them afterwards."""
        self._nodes += 1
        if self._nodes > MOST_WRITTEN:
            raise refusal(f"has over {MOST_WRITTEN:,} keys and values", "keep data in files of its own")
        return super().compose_node(parent, index)


class _ShallowScanner(Scanner):
    def fetch_more_tokens(self) -> Any:
        """Give up on brackets that are nested too deeply, since the scanner's time grows with their square."""
        if self.flow_level > DEEPEST_NESTING:
            raise RecursionError
        return super().fetch_more_tokens()


def _too_deep(source: str) -> InputError:
    message = f"is nested over {DEEPEST_NESTING} levels deep"
    return InputError(Problem((), message, "flatten it; an alias may not contain itself", source))


def _syntax_problem(error: Exception, text: str, source: str) -> Problem:
    """Turn the parser's error into a problem. A likely cause, such as a tab, is named in place of its own message."""
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        place = _place_of_character(getattr(error, "position", 0), text, source)
        reason, _, _ = str(error).partition("\n")
        return Problem((), f"is not YAML: {reason}", "remove what is not plain text", place)
    line_number = error.problem_mark.line + 1
    place, line = f"{source}:{line_number}", "".join(text.split("\n")[line_number - 1 : line_number])
    if "\t" in line:
        return Problem((), "this line has a tab, which YAML does not allow here", "use spaces", place)
    if "\xa0" in text:
        place = _place_of_character(text.index("\xa0"), text, source)
        return Problem((), "this line has a no-break space", "type a plain space there", place)
    if text.lstrip().startswith("```"):
        return Problem((), "this is a Markdown fence", "remove the lines with backticks", place)
    message = f"is not YAML: {error.problem}"
    if error.context_mark:
        message += f" ({error.context}, line {error.context_mark.line + 1})"
    return Problem((), message, "check the indentation, brackets and quotes, and put a space after each colon", place)


def _place_of(node: Node, source: str) -> str:
    return f"{source}:{node.start_mark.line + 1}"


def _place_of_character(index: int, text: str, source: str) -> str:
    line_number = text.count("\n", 0, index) + 1
    return f"{source}:{line_number}"


class _ValueBuilder:
    """This builds plain values from YAML's nodes, and notes their places and problems in the document."""

    def __init__(self, document: Document, source: str) -> None:
        self._document = document
        self._source = source
        self._values_built = 0

    def build(self, node: Node, path: KeyPath, depth: int = 0) -> Any:
        """Return the node's value. An alias is built anew each time, so the limits also stop one that explodes."""
        self._values_built += 1
        if depth > DEEPEST_NESTING:
            raise _too_deep(self._source)
        if self._values_built > MOST_VALUES:
            message = f"its aliases expand to over {MOST_VALUES:,} values"
            raise InputError(Problem((), message, "use fewer nested aliases", self._source))
        tag = str(node.tag).removeprefix(_TAG_PREFIX)
        if tag not in _PLAIN_TAGS:
            self._add_problem(node, path, f"the tag {tag} is not allowed", "write a plain value")
        if isinstance(node, ScalarNode):
            return self._scalar(node, tag, path)
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        return self._list(node, path, depth + 1)

    def _list(self, node: Node, path: KeyPath, depth: int) -> list[Any]:
        """Return a list's values, and note the line of each."""
        self._check_for_decimal_commas(node, path)
        for index, item in enumerate(node.value):
            self._document.places[*path, index] = _place_of(item, self._source)
        return [self.build(item, (*path, index), depth) for index, item in enumerate(node.value)]

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        """Return a mapping's values, and note the line of each key. Its own keys overrule those that `<<` merges in."""
        merged = self._merged_entries(node, path, depth)
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE_TAG:
                continue
            if not isinstance(key_node, ScalarNode):
                self._add_problem(key_node, path, "a key must be plain text", "put the text in quotes")
                continue
            key = self._key(key_node, path, depth)
            if key in own:
                _, _, first_line = self._document.places[*path, key].rpartition(":")
                self._add_problem(key_node, (*path, key), f"is also set on line {first_line}", "remove one")
            self._document.places[*path, key] = _place_of(key_node, self._source)
            own[key] = self.build(value_node, (*path, key), depth)
        return merged | own

    def _merged_entries(self, node: MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        """Return the entries that `<<: *base` or `<<: [*one, *other]` brings in. An earlier base overrules a later."""
        merged: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag != _MERGE_TAG:
                continue
            base_nodes = value_node.value if isinstance(value_node, SequenceNode) else [value_node]
            for base_node in base_nodes:
                base = self.build(base_node, path, depth)
                if isinstance(base, dict):
                    merged = base | merged
                else:
                    self._add_problem(key_node, path, "`<<` needs a mapping", "write it like `<<: *base`")
        return merged

    def _key(self, node: ScalarNode, path: KeyPath, depth: int) -> Any:
        """Return a key of plain digits as an integer. Any other stays the text that was typed, even `true` or `1.5`."""
        if node.tag == _INT_TAG and node.value.isdigit():
            return self.build(node, path, depth)
        return node.value

    def _scalar(self, node: ScalarNode, tag: str, path: KeyPath) -> Any:
        """Return a number, a boolean, null or a text. A number with a decimal comma is a problem, unless quoted."""
        text: str = node.value
        if tag in ("int", "float"):
            return _number(text, tag)
        if tag == "bool":
            return text.lower() == "true"
        if tag == "null":
            return None
        is_quoted = bool(node.style)
        if not is_quoted and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text):
            with_a_dot = text.replace(",", ".")
            fix = f"write {with_a_dot} for a decimal, drop the comma, or put text in quotes"
            self._add_problem(node, path, f"{text} has a comma", fix)
            return float(with_a_dot)  # Validation can then go on, and find the other problems.
        return text

    def _check_for_decimal_commas(self, node: Node, path: KeyPath) -> None:
        """Note a problem for a list like `[0,1, 0,5]`.

        YAML reads four numbers, but the spacing shows that two were meant.
        """
        neighbours = list(pairwise(node.value))
        suspects = [(left, right) for left, right in neighbours if _could_be_one_decimal(left, right)]
        if len(suspects) == len(neighbours):
            # A list without any spaces, like `[1,2,3]`, is fine. There, only a leading zero as in `[0,05]` tells.
            suspects = [(left, right) for left, right in suspects if re.match(r"0\d", right.value)]
        if suspects:
            whole, fraction = (item.value for item in suspects[0])
            fix = f"write {whole}.{fraction} for a decimal, or put a space after the comma"
            self._add_problem(node, path, f"{whole},{fraction} looks like a decimal comma", fix)

    def _add_problem(self, node: Node, path: KeyPath, message: str, fix: str) -> None:
        """Note a problem at the node's line, unless there are too many to read already."""
        if len(self._document.problems) < _MOST_PROBLEMS:
            self._document.problems.append(Problem(path, message, fix, _place_of(node, self._source)))


def _number(text: str, tag: str) -> int | float | str:
    """Return the number in a text that YAML has tagged `int` or `float`. If it holds none, the text is returned."""
    digits = text.replace("_", "")
    try:
        if tag == "float":
            return float(digits.lower().replace(".inf", "inf").replace(".nan", "nan"))
        if digits.lstrip("+-").isdigit():
            return int(digits)  # Leading zeros do not make it octal.
        return int(digits, base=0)  # A prefix like `0x` gives the base.
    except ValueError:
        return text


def _could_be_one_decimal(left: Node, right: Node) -> bool:
    """Tell whether two items of a list are integers with only a comma between them, as in `0,5`."""
    has_only_a_comma_between = right.start_mark.index - left.end_mark.index == 1
    return bool(has_only_a_comma_between and left.tag == right.tag == _INT_TAG and right.value.isdigit())
