"""Pickle functions and classes by value, for a process that runs the same Python."""

import io
import marshal
import sys
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Pickle code with the name of its file, and leave everything else to cloudpickle."""
        # cloudpickle renames every file to "<dynamic-code>", and a stuck line needs its file.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(_named_by_cell(value)),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    """Pickle a value, with the code of any function or class in it that the other process could not import."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        # Only Ray's pickler can pass on references to its objects and actors.
        return bytes(ray.cloudpickle.dumps(value))
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _named_by_cell(code: CodeType) -> CodeType:
    """Return a notebook's code with its cell, like `In[3]`, as its file. Any other code stays as it is.

    The temporary file in which IPython keeps a cell means nothing to the cell's author.
    """
    cell = _cell_of(code.co_filename)
    if cell is None:
        return code
    constants = (_named_by_cell(item) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_filename=cell, co_consts=tuple(constants))


def _cell_of(filename: str) -> str | None:
    """Return the name of the notebook cell that the file stands for, if IPython runs here and knows of one."""
    ipython = sys.modules.get("IPython")
    if not (ipython and ipython.get_ipython()):
        return None
    label_and_name = ipython.get_ipython().compile.format_code_name(filename)
    if not label_and_name:
        return None
    _, name = label_and_name
    return str(name)
