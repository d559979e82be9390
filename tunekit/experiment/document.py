"""Read YAML 1.2 into plain values, remembering the line of every key.

ruamel.yaml parses; the values are built here from its nodes, so no tag can construct an object.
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
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scanner import Scanner

from tunekit.basics.errors import InputError, KeyPath, Problem, refusal

LARGEST_FILE = 100_000
DEEPEST_NESTING = 32
MOST_WRITTEN = 4_000
MOST_VALUES = 20_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}


@dataclass
class Document:
    value: Any = None
    text: str = ""
    places: dict[KeyPath, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """Those that leave the rest of the document readable."""


class _CountingComposer(Composer):
    """Parsing is slow, so it stops at the limit rather than being judged afterwards."""

    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > MOST_WRITTEN:
            raise refusal(f"has over {MOST_WRITTEN:,} keys and values", "keep data in files of its own")
        return super().compose_node(parent, index)


class _ShallowScanner(Scanner):
    """Its look-ahead is quadratic in open brackets."""

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > DEEPEST_NESTING:
            raise RecursionError
        return super().fetch_more_tokens()


def decode(data: bytes, source: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # YAML has JSON's encodings, and tells them apart as it does.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(Problem((), "is not Unicode text", "save it as UTF-8", f"{source}:{line}")) from None


def parse_document(text: str, source: str) -> Document:
    builder = _Builder(source)
    text = re.sub(r"\r\n?", "\n", text)
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Scanner = _CountingComposer, _ShallowScanner
    try:
        with warnings.catch_warnings(action="ignore"):  # ruamel warns of reused anchors, which YAML allows.
            nodes = [node for node in yaml.compose_all(text) if node.value != ""]
    except RecursionError:
        raise builder.too_deep() from None
    except InputError as error:
        raise InputError(replace(error.problems[0], place=source)) from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise InputError(_syntax_problem(error, text, source)) from None
    if len(nodes) > 1:
        raise InputError(Problem((), "a second document starts here", "remove it", builder.place(nodes[1])))
    builder.document.value = builder.build(nodes[0], ()) if nodes else None
    builder.document.text = text
    return builder.document


def _syntax_problem(error: Exception, text: str, source: str) -> Problem:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        reason = str(error).partition("\n")[0]
        return Problem((), f"is not YAML: {reason}", "remove what is not plain text", f"{source}:{line}")
    index = error.problem_mark.line
    place = f"{source}:{index + 1}"
    if "\t" in "".join(text.split("\n")[index : index + 1]):
        return Problem((), "this line has a tab, which YAML does not allow here", "use spaces", place)
    if "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        return Problem((), "this line has a no-break space", "type a plain space there", f"{source}:{line}")
    if text.lstrip().startswith("```"):
        return Problem((), "this is a Markdown fence", "remove the lines with backticks", place)
    opened = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
    fix = "check the indentation, brackets and quotes, and put a space after each colon"
    return Problem((), f"is not YAML: {error.problem}{opened}", fix, place)


class _Builder:
    def __init__(self, source: str) -> None:
        self.document = Document(places={(): source})
        self._source = source
        self._values = 0

    def place(self, node: Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"

    def too_deep(self) -> InputError:
        message = f"is nested over {DEEPEST_NESTING} levels deep"
        return InputError(Problem((), message, "flatten it; an alias may not contain itself", self._source))

    def build(self, node: Node, path: KeyPath, depth: int = 0) -> Any:
        self._values += 1
        if depth > DEEPEST_NESTING:
            raise self.too_deep()
        if self._values > MOST_VALUES:
            message = f"its aliases expand to over {MOST_VALUES:,} values"
            raise InputError(Problem((), message, "use fewer nested aliases", self._source))
        tag = str(node.tag).removeprefix(_TAG)
        if tag not in _PLAIN_TAGS:
            self._problem(node, path, f"the tag {tag} is not allowed", "write a plain value")
        if isinstance(node, ScalarNode):
            return self._scalar(node, tag, path)
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        self._refuse_decimal_commas(node, path)
        for index, item in enumerate(node.value):
            self.document.places[*path, index] = self.place(item)
        return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in sorted(node.value, key=lambda pair: pair[0].tag != f"{_TAG}merge"):
            if key_node.tag == f"{_TAG}merge":
                is_list = not isinstance(value_node, MappingNode | ScalarNode)
                for base_node in value_node.value if is_list else [value_node]:
                    base = self.build(base_node, path, depth)
                    if isinstance(base, dict):
                        merged = base | merged
                    else:
                        self._problem(key_node, path, "`<<` needs a mapping", "write it like `<<: *base`")
            elif not isinstance(key_node, ScalarNode):
                self._problem(key_node, path, "a key must be plain text", "put the text in quotes")
            else:
                is_number = key_node.tag == f"{_TAG}int" and key_node.value.isdigit()
                key = self.build(key_node, path, depth) if is_number else key_node.value
                if key in own:
                    first = self.document.places[*path, key].rpartition(":")[2]
                    self._problem(key_node, (*path, key), f"is also set on line {first}", "remove one")
                self.document.places[*path, key] = self.place(key_node)
                own[key] = self.build(value_node, (*path, key), depth)
        return merged | own

    def _scalar(self, node: ScalarNode, tag: str, path: KeyPath) -> Any:
        text: str = node.value
        try:
            if tag == "int":
                digits = text.replace("_", "")
                return int(digits, 10 if digits.lstrip("+-").isdigit() else 0)
            if tag == "float":
                return float(re.sub(r"\.(?=inf|nan)|_", "", text.lower()))
        except ValueError:
            return text
        if tag in ("bool", "null"):
            return text.lower() == "true" if tag == "bool" else None
        if not node.style and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text):
            fix = f"write {text.replace(',', '.')} for a decimal, drop the comma, or put text in quotes"
            self._problem(node, path, f"{text} has a comma", fix)
            return float(text.replace(",", "."))
        return text

    def _refuse_decimal_commas(self, node: Node, path: KeyPath) -> None:
        """YAML reads `[0,1, 0,5]` as four numbers, but the spacing says that two were meant."""
        items = node.value
        pairs = list(pairwise(items))
        glued = [(a, b) for a, b in pairs if b.start_mark.index - a.end_mark.index == 1]
        decimals = [(a, b) for a, b in glued if a.tag == b.tag == f"{_TAG}int" and b.value.isdigit()]
        if len(decimals) == len(pairs):
            decimals = [(a, b) for a, b in decimals if re.match(r"0\d", b.value)]
        if decimals:
            whole, fraction = (item.value for item in decimals[0])
            fix = f"write {whole}.{fraction} for a decimal, or put a space after the comma"
            self._problem(node, path, f"{whole},{fraction} looks like a decimal comma", fix)

    def _problem(self, node: Node, path: KeyPath, message: str, fix: str) -> None:
        problem = Problem(path, message, fix, self.place(node))
        if len(self.document.problems) < 100:
            self.document.problems.append(problem)
