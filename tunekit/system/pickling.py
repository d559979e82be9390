"""Pickle functions and classes by value, for a process that runs the same Python."""

import io
import marshal
import sys
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle renames every file to "<dynamic-code>", and a stuck line needs its file.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(_named_by_cell(value)),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        # Only Ray's pickler can pass on references to its objects and actors.
        return bytes(ray.cloudpickle.dumps(value))
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _named_by_cell(code: CodeType) -> CodeType:
    """A notebook's code is in `In[3]`, rather than in a temporary file that means nothing to its author."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if not (cell := shell and shell.compile.format_code_name(code.co_filename)):
        return code
    constants = (_named_by_cell(item) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_filename=cell[1], co_consts=tuple(constants))
