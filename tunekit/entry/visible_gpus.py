"""Notice training code that chooses its own GPUs, and so trains on those of other trials."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tunekit.system import gpus
from tunekit.training.link import Link


@contextmanager
def warning_of_other_gpus(link: Link) -> Iterator[None]:
    """Warn if the code in this block makes a GPU visible that the attempt was not given."""
    job, given = link.job, gpus.visible()
    try:
        yield
    finally:
        # Under `import_once`, a fork comes out of the import with another job, and with that job's GPUs.
        if given is not None and not job.only_load and link.job is job and os.getpid() == link.pid:
            _warn_of_gpus_besides(given, link)


def _warn_of_gpus_besides(given: list[str], link: Link) -> None:
    chosen = gpus.visible()
    if chosen is not None and set(chosen) <= set(given):
        return
    link.notice(
        "other_gpus",
        "the code replaces CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, and so may train on another trial's GPU; "
        "remove that line, and set the variable for the whole search instead",
    )
