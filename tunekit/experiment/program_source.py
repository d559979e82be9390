"""Find out from a Python script's source how it declares its options, without running it."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

Declaration = dict[str, str]
"""The keywords with which an option is declared, each as its source, such as `{"type": "bool", "default": "True"}`."""


class ProgramSource:
    def __init__(self, words: Sequence[str], root: Path) -> None:
        """Read the first script in a command line, and the files beside it that it imports, where options may be."""
        self._modules: list[ast.Module] = []
        scripts = [root / word for word in words if word.endswith(".py")]
        if not scripts or not (script := _parsed(scripts[0])):
            return
        self._modules.append(script)
        for name in _imported_names(script):
            if module := _parsed(scripts[0].parent / f"{name.replace('.', '/')}.py"):
                self._modules.append(module)

    def imports(self, name: str) -> bool:
        return any(name in _imported_names(module) for module in self._modules)

    def declaration_of(self, option: str) -> Declaration | None:
        """Return how the program declares an option, in a call or else as a field.

        `None` means that it is not found.
        """
        for find in (_declaration_in_a_call, _declaration_in_a_class):
            for node in self._nodes():
                if (declaration := find(node, option)) is not None:
                    return declaration
        return None

    def _nodes(self) -> Iterator[ast.AST]:
        for module in self._modules:
            yield from ast.walk(module)


def _declaration_in_a_call(node: ast.AST, option: str) -> Declaration | None:
    """Return the keywords if this call declares the option, for argparse, click or absl."""
    if not isinstance(node, ast.Call):
        return None
    constants = [ast.unparse(argument).strip("'") for argument in node.args if isinstance(argument, ast.Constant)]
    if f"--{option}" in constants and ast.unparse(node.func).endswith(("add_argument", "option")):
        return _keywords(node)
    if constants[:1] == [option] and "DEFINE_" in ast.unparse(node.func):
        if len(constants) > 1:  # absl takes the default as the second argument, as in `DEFINE_boolean("name", True)`.
            return {"default": constants[1], **_keywords(node)}
        return _keywords(node)
    return None


def _declaration_in_a_class(node: ast.AST, option: str) -> Declaration | None:
    """Return the default if this class has a field for the option. tyro and Hugging Face make options of fields."""
    if not isinstance(node, ast.ClassDef):
        return None
    name = option.replace("-", "_")
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and field.value and ast.unparse(field.target) == name:
            default = ast.unparse(field.value)
            if isinstance(field.value, ast.Call):  # It may be `field(default=True)`.
                default = _keywords(field.value).get("default", default)
            return {"default": default}
    return None


def _keywords(call: ast.Call) -> Declaration:
    return {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}


def _parsed(path: Path) -> ast.Module | None:
    """Return the file's syntax tree, or `None` if it is missing, as a library's is, or is for another Python."""
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def _imported_names(module: ast.Module) -> Iterator[str]:
    """Yield the name of each module that this one imports, also inside its functions."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
