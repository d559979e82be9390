"""A place is the hardware that one attempt runs on: a node, and the GPUs that the attempt has there."""

from typing import NamedTuple


class Place(NamedTuple):
    node: str = ""
    """Ray's id of the node. Two workers on one machine have different ids."""
    host: str = ""
    gpus: tuple[str, ...] = ()

    def __str__(self) -> str:
        host = self.host or "this machine"
        return f"GPU {','.join(self.gpus)} of {host}" if self.gpus else host
