"""Read the few private names of Ray's that the command's process needs, without importing Ray.

A Ray that lacks one costs a warning or a default, and nothing more. tests/ray_backend checks each of them.
"""

import re
from typing import Any

_RAY_IN_A_PICKLE = re.compile(rb"_object_ref_deserializer|_actor_handle_deserializer|ray\.(actor|remote_function|data)")


def refers_to_ray(pickled: bytes) -> bool:
    """Tell whether pickled code holds Ray objects, actors or tasks, going by the names in its bytes."""
    return bool(_RAY_IN_A_PICKLE.search(pickled))


def has_several_brackets(scheduler: Any) -> bool:
    """Tell whether Ray's ASHA has several brackets. It puts trials into them at random, which no resume can repeat."""
    return len(getattr(scheduler, "_brackets", ())) > 1


def pauses_instead_of_stopping(median_rule: Any) -> bool:
    """Tell whether Ray's median rule was made with `hard_stop=False`, so that it pauses poor trials."""
    return not getattr(median_rule, "_hard_stop", True)
