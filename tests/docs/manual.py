"""The pages of the manual, taken apart into code blocks and prose."""

import ast
import builtins
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^ *(```+|~~~+) *(\w*).*\n((?:.*\n)*?) *\1 *$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """A block that the reader is to save names its file in a first comment."""
        named = re.match(r"(?:#!.*\n)?# (\w+\.\w+)\n", self.text)
        return named and named[1]

    def assumed_names(self):
        """Those that this Python code reads and does not define."""
        read, bound = set(), set(dir(builtins))
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.Name):
                (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
            elif isinstance(node, ast.alias):
                bound.add(node.asname or node.name.partition(".")[0])
            else:
                bound.add(node.arg if isinstance(node, ast.arg) else getattr(node, "name", None))
        return sorted(read - bound)


def blocks_of(page):
    text = page.read_text("utf-8")
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for found in _FENCED.finditer(text)
    ]


def leading_blocks_of(page):
    """Those above its first section. The Slurm page's first recipe needs Slurm, so there it is the second."""
    heading = "\n## With a job array" if page.stem == "slurm" else "\n## "
    lines = page.read_text("utf-8").partition(heading)[0].count("\n")
    return [block for block in blocks_of(page) if block.line <= lines]


def prose_of(page):
    return _FENCED.sub("", page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
