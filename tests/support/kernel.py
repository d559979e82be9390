"""A real Jupyter kernel, driven the way a notebook's front end does."""

import ast
import textwrap
from contextlib import contextmanager

from jupyter_client.manager import start_new_kernel

from support.leftovers import Leftovers


class Kernel:
    def __init__(self, manager, client):
        self.manager = manager
        self._client = client

    def send(self, code):
        return self._client.execute(textwrap.dedent(code).strip())

    def collect(self, request):
        """Every output of that cell, as (type, content)."""
        outputs = []
        while True:
            message = self._client.get_iopub_msg(timeout=150)
            kind, content = message["msg_type"], message["content"]
            is_ours = message["parent_header"].get("msg_id") == request
            if is_ours and kind == "status" and content["execution_state"] == "idle":
                return outputs
            if kind not in ("status", "execute_input"):
                outputs.append((kind, content))

    def run(self, code):
        outputs = self.collect(self.send(code))
        assert not errors_in(outputs), "\n".join(dict(outputs)["error"]["traceback"])
        return outputs

    def error_of(self, code):
        [error] = errors_in(self.collect(self.send(code)))
        return error

    def value(self, expression):
        return ast.literal_eval(
            ast.literal_eval(dict(self.run(f"repr({expression})"))["execute_result"]["data"]["text/plain"])
        )


def errors_in(outputs):
    return [f"{content['ename']}: {content['evalue']}" for kind, content in outputs if kind == "error"]


def last_display(outputs):
    return [content["data"] for kind, content in outputs if kind == "update_display_data"][-1]


@contextmanager
def kernel_in(folder):
    """Fails if a process outlives the kernel."""
    leftovers = Leftovers()
    manager, client = start_new_kernel(startup_timeout=120, cwd=str(folder))
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
        leftovers.assert_none(within=30)
