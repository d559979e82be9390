"""The private names of Ray's that the command's process reads, without importing Ray.

A Ray that lacks one costs a warning or a default, and nothing more. tests/ray_backend checks each of them.
"""

import re
from typing import Any

_RAY_IN_A_PICKLE = re.compile(rb"_object_ref_deserializer|_actor_handle_deserializer|ray\.(actor|remote_function|data)")


def refers_to_ray(pickled: bytes) -> bool:
    """Whether pickled code has Ray objects, actors or tasks."""
    return bool(_RAY_IN_A_PICKLE.search(pickled))


def has_several_brackets(scheduler: Any) -> bool:
    """Ray's ASHA then puts each trial into one of them at random."""
    return len(getattr(scheduler, "_brackets", ())) > 1


def pauses_instead_of_stopping(median_rule: Any) -> bool:
    return not getattr(median_rule, "_hard_stop", True)
